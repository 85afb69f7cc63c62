# Builds the extension for one torch. fused_gather/_native/build.py passes the paths, because
# find_package(Torch) needs a complete CUDA toolkit and this needs only nvcc.
cmake_minimum_required(VERSION 3.24)
project(fused_gather LANGUAGES CXX)

set(TORCH_DIR "" CACHE PATH "The torch package's folder")
set(TORCH_CXX11_ABI 1 CACHE STRING "torch.compiled_with_cxx11_abi()")
set(PYTHON_INCLUDE_DIRS "" CACHE STRING "The folders of Python.h and pybind11's headers")
set(TORCH_CUDA_ARCH_LIST "" CACHE STRING "As in torch; empty for sm_80 and newer")
option(FUSED_GATHER_CUDA "Build the CUDA kernel" OFF)
option(FUSED_GATHER_WERROR "Treat warnings as errors" OFF)

add_library(_C MODULE
  csrc/ops/collectives.cpp
  csrc/ops/local.cpp
  csrc/ops/module.cpp
  csrc/plan/agreement.cpp
  csrc/plan/all_gather.cpp
  csrc/plan/all_to_all.cpp
  csrc/plan/arguments.cpp
  csrc/plan/output.cpp
  csrc/plan/reduce_scatter.cpp
  csrc/plan/staging.cpp
  csrc/row_copy/leaves.cpp
  csrc/row_copy/reduce.cpp
  csrc/row_copy/row_copy.cpp
  csrc/transport/direct/channel.cpp
  csrc/transport/direct/connection.cpp
  csrc/transport/direct/direct.cpp
  csrc/transport/direct/segment.cpp
  csrc/transport/group.cpp
  csrc/transport/group_state.cpp
  csrc/transport/route.cpp
  csrc/transport/settings.cpp
  csrc/transport/staged/buffers.cpp
  csrc/transport/staged/pending.cpp
  csrc/transport/staged/staged.cpp
  csrc/transport/staged/uneven.cpp)
set_target_properties(_C PROPERTIES
  PREFIX ""
  CXX_STANDARD 20
  CXX_STANDARD_REQUIRED ON
  CXX_VISIBILITY_PRESET hidden
  CXX_SCAN_FOR_MODULES OFF
  COMPILE_WARNING_AS_ERROR ${FUSED_GATHER_WERROR}
  # torch's libraries are loaded first, wherever they are.
  SKIP_BUILD_RPATH ON
  # Parsing torch's headers takes most of the build, so do it as seldom as possible.
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(csrc/ops/module.cpp csrc/row_copy/reduce.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

target_include_directories(_C PRIVATE csrc)
target_include_directories(_C SYSTEM PRIVATE "${TORCH_DIR}/include" ${PYTHON_INCLUDE_DIRS})
target_compile_definitions(_C PRIVATE _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
target_link_directories(_C PRIVATE "${TORCH_DIR}/lib")
target_link_libraries(_C PRIVATE c10 torch_cpu torch_python)

# at::parallel_for is inline, and serial unless its caller is built with OpenMP.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "No OpenMP: CPU copies will use one thread")
endif()

if(FUSED_GATHER_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  # NVIDIA's wheel keeps its libraries in lib, but its nvcc looks for them in lib64.
  cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_dir)
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${nvcc_dir}/../lib\"")
  enable_language(CUDA)

  # Hosts with other GPUs may share the build cache, so "native" gets every family too.
  if(TORCH_CUDA_ARCH_LIST AND NOT TORCH_CUDA_ARCH_LIST MATCHES "^(native|Auto|All|all|all-major)$")
    set(architectures "${TORCH_CUDA_ARCH_LIST}")
    foreach(alias "Volta=7.0+PTX" "Turing=7.5+PTX" "Ampere=8.0 8.6+PTX" "Ada=8.9+PTX"
                  "Hopper=9.0+PTX" "Blackwell=10.0 12.0+PTX")
      string(REPLACE "=" ";" alias "${alias}")
      string(REPLACE ${alias} architectures "${architectures}")
    endforeach()
    string(REGEX MATCHALL "[^ ;,]+" architectures "${architectures}")
  else()
    # Code for X.0 runs on every X.Y, and the newest one's PTX on whatever comes later.
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code
      OUTPUT_VARIABLE architectures COMMAND_ERROR_IS_FATAL ANY)
    set(families "([89]|[1-9][0-9])0")
    if(TORCH_CUDA_ARCH_LIST)
      string(APPEND families "|7[05]")
    endif()
    string(REGEX MATCHALL "sm_(${families})\n" architectures "${architectures}")
    list(TRANSFORM architectures REPLACE "sm_([0-9]+)([0-9])\n" "\\1.\\2")
    list(SORT architectures COMPARE NATURAL)
    list(TRANSFORM architectures APPEND "+PTX" AT -1)
  endif()

  foreach(architecture IN LISTS architectures)
    if(NOT architecture MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR
        "TORCH_CUDA_ARCH_LIST has '${architecture}'; use entries such as 8.0, 9.0a or 10.0+PTX")
    endif()
    set(number "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    list(APPEND cuda_flags "-gencode=arch=compute_${number},code=sm_${number}")
    if(CMAKE_MATCH_3)
      list(APPEND cuda_flags "-gencode=arch=compute_${number},code=compute_${number}")
    endif()
  endforeach()
  list(JOIN architectures " " architectures)

  target_sources(_C PRIVATE csrc/row_copy/kernel.cu)
  set_source_files_properties(csrc/row_copy/kernel.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set_target_properties(_C PROPERTIES
    CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(_C PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags} --threads=0 -Xcompiler=-Wall,-Wextra>)
  target_compile_definitions(_C PRIVATE
    FUSED_GATHER_CUDA FUSED_GATHER_CUDA_ARCHITECTURES="${architectures}")
  target_include_directories(_C SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(_C PRIVATE c10_cuda)
  # The CUDA runtime is linked statically; keep its symbols apart from those of torch's copy.
  target_link_options(_C PRIVATE "LINKER:--exclude-libs,ALL")
endif()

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

set(sources "${CMAKE_SOURCE_DIR}/csrc")
set(headers "${TORCH_DIR}/include" ${PYTHON_INCLUDE_DIRS})
# ccache hashes paths. Through links in the build folder, they are the same for every copy of the
# sources and of torch.
if(CMAKE_CXX_COMPILER_LAUNCHER MATCHES "(^|/)ccache$")
  file(CREATE_LINK "${sources}" "${CMAKE_BINARY_DIR}/csrc" SYMBOLIC)
  set(sources "${CMAKE_BINARY_DIR}/csrc")
  set(links "")
  foreach(folder IN LISTS headers)
    list(LENGTH links index)
    file(CREATE_LINK "${folder}" "${CMAKE_BINARY_DIR}/include${index}" SYMBOLIC)
    list(APPEND links "${CMAKE_BINARY_DIR}/include${index}")
  endforeach()
  set(headers ${links})
  list(PREPEND CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${CMAKE_BINARY_DIR}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

# Parsing torch's headers is slow, so these are compiled as one. CMake's own unity build would name
# them by their absolute paths.
set(unity
  ops/autograd.cpp
  ops/collectives.cpp
  ops/local.cpp
  plan/agreement.cpp
  plan/all_gather.cpp
  plan/all_to_all.cpp
  plan/arguments.cpp
  plan/output.cpp
  plan/reduce_scatter.cpp
  plan/staging.cpp
  row_copy/leaves.cpp
  row_copy/row_copy.cpp
  transport/direct/channel.cpp
  transport/direct/connection.cpp
  transport/direct/direct.cpp
  transport/direct/segment.cpp
  transport/group.cpp
  transport/group_state.cpp
  transport/route.cpp
  transport/settings.cpp
  transport/staged/buffers.cpp
  transport/staged/capture.cpp
  transport/staged/ledger.cpp
  transport/staged/pending.cpp
  transport/staged/staged.cpp
  transport/staged/uneven.cpp)
list(TRANSFORM unity REPLACE ".+" "#include \"\\0\"\n")
file(WRITE "${CMAKE_BINARY_DIR}/unity.cpp" ${unity})

add_library(_C MODULE
  "${CMAKE_BINARY_DIR}/unity.cpp"
  "${sources}/ops/module.cpp"
  "${sources}/row_copy/launch.cpp"
  "${sources}/row_copy/reduce.cpp")
set_target_properties(_C PROPERTIES
  PREFIX ""
  CXX_STANDARD 20
  CXX_STANDARD_REQUIRED ON
  CXX_VISIBILITY_PRESET hidden
  CXX_SCAN_FOR_MODULES OFF
  COMPILE_WARNING_AS_ERROR ${FUSED_GATHER_WERROR}
  # torch's libraries are loaded first, wherever they are.
  SKIP_BUILD_RPATH ON)

target_include_directories(_C PRIVATE "${sources}")
target_include_directories(_C SYSTEM PRIVATE ${headers})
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

  target_sources(_C PRIVATE "${sources}/row_copy/kernel.cu")
  set_target_properties(_C PROPERTIES
    CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(_C PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags} --threads=0 -Xcompiler=-Wall,-Wextra>)
  # For this file alone, so that the others compile the same with any nvcc or none.
  list(TRANSFORM CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES PREPEND -isystem
    OUTPUT_VARIABLE cuda_headers)
  set_source_files_properties("${sources}/row_copy/launch.cpp" PROPERTIES
    COMPILE_DEFINITIONS FUSED_GATHER_CUDA_ARCHITECTURES="${architectures}"
    COMPILE_OPTIONS "${cuda_headers}")
  target_link_libraries(_C PRIVATE c10_cuda)
  # The CUDA runtime is linked statically; keep its symbols apart from those of torch's copy.
  target_link_options(_C PRIVATE "LINKER:--exclude-libs,ALL")
endif()

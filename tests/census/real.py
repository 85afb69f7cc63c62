"""Real weights with no plan, each beside its unsplit self. It needs timm and sentence-transformers.

torchrun --standalone --nproc-per-node 3 -m tests.census.real [NAME ...]
"""

import copy
import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

import fused_gather
from tests.models.families import assert_near
from tests.support.counting import Arithmetic

TEXT = "A rank holds a share of the sequence, and the model computes what it did before. " * 3


def _sound(seconds):
    """A voice's pitch, which rises and falls, in noise."""
    time = torch.arange(16_000 * seconds + 77) / 16_000
    noise = torch.randn(len(time), generator=torch.Generator().manual_seed(0))
    return (900 * time + 40 * (3 * time).sin()).sin() * (2 * time).sin().relu() + 0.05 * noise


def _gradients(model, loss):
    loss.backward()
    found = [each.grad for each in model.parameters() if each.grad is not None]
    found = [getattr(each, "full_tensor", lambda each=each: each)() for each in found]
    return [loss, torch.cat([each.flatten() for each in found])]


def _language(name, kind):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids

    def run(model):
        found = _gradients(model, model(input_ids=tokens, labels=tokens).loss)
        return [*found, model.generate(tokens, max_new_tokens=8, do_sample=False, pad_token_id=0)]

    return kind.from_pretrained(name), run


def gpt2():
    return _language("openai-community/gpt2", transformers.AutoModelForCausalLM)


def t5():
    return _language("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM)


def whisper():
    name = "openai/whisper-tiny"
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(_sound(9).numpy(), sampling_rate=16_000, return_tensors="pt").input_features

    def run(model):
        options = {"return_dict_in_generate": True, "output_logits": True, "language": "en"}
        found = model.generate(features, max_new_tokens=12, **options)
        return [found.sequences, torch.stack(found.logits)]

    return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), run


def minilm():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return model, lambda model: [model.encode([TEXT, TEXT[:50]], convert_to_tensor=True)]


def resnet():
    import timm

    image = torch.randn(2, 3, 773, 331, generator=torch.Generator().manual_seed(0))

    def run(model):
        loss = torch.nn.functional.cross_entropy(model(image.double()), torch.tensor([3, 500]))
        return [*_gradients(model, loss), model.layer4[1].bn2.running_var]

    # In float32 a rounding flips some ReLUs, which moves a gradient by 0.4%.
    return timm.create_model("resnet18.a1_in1k", pretrained=True).double().train(), run


def wav2vec2():
    @torch.no_grad()
    def run(model):
        logits = model(_sound(60)[None]).logits
        return [logits, logits.argmax(-1)]

    return transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"), run


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for name in sys.argv[1:] or ("gpt2", "t5", "whisper", "minilm", "resnet", "wav2vec2"):
        base, run = globals()[name]()
        with Arithmetic() as theirs:
            expected = run(copy.deepcopy(base))
        for call in (fused_gather.context_parallel, fused_gather.tensor_parallel):
            model = call(copy.deepcopy(base), mesh)
            with Arithmetic() as ours:
                results = run(model)
            errors = []
            for one, other in zip(results, expected, strict=True):
                assert_near(one, other, name, 1e-3 if one.is_floating_point() else 0)
                errors.append(
                    f"{(one - other).abs().max() / other.abs().max().clamp_min(1e-9):.0e}"
                )
            if dist.get_rank() == 0:
                share = f"{mesh.size() * ours.total / theirs.total:.2f}x an even share"
                print(f"{name}, {call.__name__}: {share}, errors {errors}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

import load_memory
import pytest
import torch
import whole_model as whole

import mixmul.hf

from . import tiny


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_the_timed_step_is_the_models_own(kind):
    model = tiny.model(kind, num_hidden_layers=2, sliding_window=4)
    step = whole.stepper(model, model.config, whole.Phase(2, 12, 12), tiny.TOKENS)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        assert tiny.error(step(model), tiny.logits(model)[:, -1]) < 1e-4


@pytest.mark.parametrize(
    ("name", "format"),
    [("gpt-oss-20b", "mxfp4"), ("qwen3-30b-fp8", "fp8_128x128"), ("qwen3-30b-int4", "int4_1x32_f16")],
)
def test_the_sparse_checkpoints_are_whole(name, format, tmp_path):
    config, quantization = load_memory.CHECKPOINTS[name]
    size, layer = load_memory.write(tmp_path, tiny.model(config.model_type, num_hidden_layers=2).config, quantization)
    stored = tiny.read(tmp_path)
    assert size == sum(tensor.nbytes for tensor in stored.values())
    assert layer == sum(tensor.nbytes for key, tensor in stored.items() if ".layers.1." in key)
    assert {pair[0] for pair in tiny.formats(mixmul.hf.load(tmp_path))[0]} == {format}

"""All that mixmul knows of vLLM's layers. vLLM keeps its model code, its scheduler and its collectives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod

from mixmul.activations import Activation, ClampedSwiGLU, GeGLU, ReLU2, SwiGLU
from mixmul.integrations.serving.block import routes_alike, shared_expert
from mixmul.integrations.serving.config import EngineConfig
from mixmul.integrations.serving.experts import ServedExperts, Share
from mixmul.integrations.serving.layer import Settings
from mixmul.integrations.serving.linear import ServedLinear
from mixmul.integrations.serving.plan import NAME, Left, Plan
from mixmul.integrations.serving.source import FromFloats, as_engines_flatten
from mixmul.nn import MoE, Router
from mixmul.ops import route

_log = init_logger("vllm.mixmul").info


def method_for(config: EngineConfig, layer: Any, prefix: str) -> Any:
    if not isinstance(layer, (LinearBase, RoutedExperts)):  # attention with its KV cache, embeddings and the head
        return config.stock and config.stock.get_quant_method(layer, prefix)
    if config.plan.is_empty:
        _let_temporaries_be_reused()
    try:
        return (_linear if isinstance(layer, LinearBase) else _experts)(config, layer, prefix)
    except Left as reason:
        method = config.leave(layer, prefix, reason)
        return method or (UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None)


def _settings(dtype: torch.dtype) -> Settings:
    engine = get_current_vllm_config()
    offload = engine.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise Left("weights are offloaded to the host")
    tokens = engine.scheduler_config.max_num_batched_tokens * engine.parallel_config.data_parallel_size
    return Settings(
        torch.empty(0).device, dtype, tokens, bool(envs.VLLM_BATCH_INVARIANT), engine.load_config.load_format
    )


def _let_temporaries_be_reused() -> None:
    """While it loads a model, vLLM has torch split no cached block of 20 MiB or more, and then undoes that.

    Tensors of 1 to 10 MiB live in blocks of exactly 20, so a block that falls empty would never be used again, and
    laying experts out would fill the card with them.
    """
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
        settings = torch.cuda.memory._snapshot()["allocator_settings"]  # `memory_stats` has only the first limit
        if settings["max_split_size"] == 20 << 20:
            others = [
                each for each in settings.get("PYTORCH_CUDA_ALLOC_CONF", "").split(",") if "max_split" not in each
            ]
            torch._C._accelerator_setAllocatorSettings(",".join([*filter(None, others), "max_split_size_mb:21"]))


def _linear(config: EngineConfig, layer: Any, prefix: str) -> Any:
    settings = _settings(layer.params_dtype)
    source = config.plan.linear(prefix, config.packed_modules_mapping, layer.input_size, settings)
    if source is None:
        return UnquantizedLinearMethod()
    served = ServedLinear(prefix, source, settings)
    if prefix.endswith("kv_b_proj"):  # Latent attention casts this layer's input to the type of its `weight`.
        served.inlet_dtype = settings.dtype
    return MixmulLinearMethod(config.plan, served)


def _experts(config: EngineConfig, layer: Any, prefix: str) -> Any:
    moe, settings = layer.moe_config, _settings(layer.params_dtype)
    parallel = moe.moe_parallel_config
    if moe.is_lora_enabled:
        raise Left("LoRA on experts needs vLLM's kernels")
    if parallel.use_all2all_kernels and parallel.all2all_backend != "allgather_reducescatter":
        raise Left(f"the all2all backend {parallel.all2all_backend} needs vLLM's kernels")
    if layer.rocm_aiter_fmoe_enabled:
        raise Left("AITER's MoE is turned on")
    leaves = list(filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)))
    sizes = moe.hidden_dim, moe.intermediate_size
    source = config.plan.experts(prefix, moe.num_logical_experts, leaves, sizes, settings)
    if layer.activation.value == "swigluoai" and not isinstance(source, FromFloats):
        if config.plan.quantization.method != "mxfp4":
            raise Left("vLLM reads gpt-oss's experts itself, unless they are in floats or as OpenAI stores them")
        source = as_engines_flatten(source)
    share = Share(moe.num_local_experts, *sizes, parallel.tp_rank, parallel.tp_size)
    served = ServedExperts(prefix, source, settings, share, _activation(layer), moe.has_bias)
    return MixmulMoEMethod(config.plan, served, moe)


def _activation(layer: Any) -> Activation:
    name, limit = layer.activation.value, layer.swiglu_limit
    alpha, offset = 1.0 if layer.swiglu_alpha is None else layer.swiglu_alpha, layer.swiglu_beta or 0.0
    known = {
        "silu": SwiGLU(alpha, limit or None, offset),
        "swigluoai_uninterleave": SwiGLU(alpha, limit or None, offset),
        "swigluoai": SwiGLU(1.702, 7.0, 1.0),
        "swiglustep": ClampedSwiGLU(7.0),
        "gelu": GeGLU("none"),
        "gelu_tanh": GeGLU("tanh"),
        "relu2_no_mul": ReLU2(),
    }
    if name not in known:
        raise Left(f"mixmul lacks the activation {name}")
    return known[name]


class _Method:
    def __init__(self, plan: Plan, served: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.plan, self.served, self.engine = plan, served, get_current_vllm_config()

    def process_weights_after_loading(self, layer: Any) -> None:
        self.plan.finish(self.served, layer, _log)
        # vLLM reuses a compiled graph with no guards, so formats and layouts must be in the key of its cache.
        if isinstance(self.engine.additional_config, dict):
            self.engine.additional_config[NAME] = sorted(self.plan.traced)


class MixmulLinearMethod(_Method, LinearMethodBase):
    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **attrs: Any
    ) -> None:
        rank = 0 if input_size_per_partition == layer.input_size else layer.tp_rank
        self.served.attach(
            layer, output_partition_sizes, input_size_per_partition, rank, layer.input_size, attrs["weight_loader"]
        )
        self.plan.serve(self.served)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.served(x, bias)


class MixmulMoEMethod(_Method, FusedMoEMethodBase):
    def __init__(self, plan: Plan, served: ServedExperts, moe: Any) -> None:
        super().__init__(plan, served, moe)
        self.routing: dict[str, Any] | None = None  # `route`'s options, once it stands in for vLLM's routing
        self.block: MoE | None = None

    @property
    def is_monolithic(self) -> bool:
        """vLLM then leaves the routing to `apply_monolithic`."""
        return self.routing is not None

    @property
    def supports_eplb(self) -> bool:
        return True

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        """Without one, vLLM gathers the ranks' tokens before `apply`, and scatters the sums after it."""

    def create_weights(self, layer: Any, **_: Any) -> None:
        self.served.attach(layer, "bias", lambda first, suffix: self._loader(layer, first, suffix))
        for name, inlet in layer.named_parameters(recurse=False):
            if name.startswith(("w13_", "w2_")):
                inlet.quant_method = "block"  # so that the scales of a stack are transposed with it
                if layer.activation.value == "swigluoai":  # gpt-oss in floats is loaded by this call alone
                    inlet.copy_ = lambda stack, inlet=inlet: inlet.weight_loader(inlet, stack)
        engine = self.engine
        if not (engine.parallel_config.enable_eplb or _records_routing(engine) or layer.apply_router_weight_on_input):
            runners = engine.compilation_config.static_forward_context  # which has this layer's once that is built
            self.served.extend = lambda: self._take_routing(runners[layer.layer_name], layer)
        self.plan.serve(self.served)

    def _loader(self, layer: Any, first: bool, suffix: str) -> Callable[..., bool]:
        def weight_loader(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str = "",
            shard_id: str | None = None,
            expert_id: int | None = None,
            return_success: bool = False,
        ) -> bool:
            if shard_id is None or expert_id is None:
                if not self.served.rehearses(param, None):
                    self.served.receive_interleaved(first, suffix, loaded_weight)
                return True
            stack = loaded_weight.ndim == 3  # Llama 4's, of which vLLM has taken the local experts
            expert = layer._map_global_expert_id_to_local_expert_id(expert_id)
            if expert >= 0 and not self.served.rehearses(param, len(loaded_weight) if stack else 1):
                for local, tensor in enumerate(loaded_weight) if stack else [(expert, loaded_weight)]:
                    self.served.receive(local, shard_id, suffix, tensor)
            return expert >= 0

        weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
        return weight_loader

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        if layer.apply_router_weight_on_input:  # Llama 4, which chooses one expert
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return self.served.module(x, topk_ids, topk_weights, expert_map=layer.expert_map)

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, *_: Any, **__: Any) -> Tensor:
        if self.block is not None:
            return self.block(x, expert_map=layer.expert_map)
        return self.served.module(x, *route(router_logits, **self.routing or {}), expert_map=layer.expert_map)

    def _take_routing(self, runner: Any, layer: Any) -> MoE | None:
        """Takes over the top-k, and if vLLM's runner holds them, the router's GEMM and the shared expert too."""
        self.routing = _routing(runner.router, layer, self.served.settings)
        gate, parallel = runner.gate, self.moe.moe_parallel_config
        if self.routing is None:
            return None
        self.served.note = " with top-k"
        if (
            type(runner).__name__ != "MoERunner"
            or type(gate).__name__ not in ("ReplicatedLinear", "GateLinear")
            or not isinstance(gate.quant_method, UnquantizedLinearMethod)
            or gate.weight.shape != (self.moe.num_experts, self.moe.hidden_dim)
            or any((runner.shared_expert_gate, runner.routed_input_transform, runner.routed_output_transform))
            or runner.do_naive_dispatch_combine  # Ranks exchange the logits.
            or parallel.pcp_size > 1
        ):
            return None
        shared, shared_gate = _take_shared_expert(runner, self.served, self.routing)
        invariant, dtype = self.served.settings.batch_invariant, getattr(gate, "out_dtype", None)
        weight = gate.weight.data  # As vLLM's own subclass, it would make every call check and plan anew.
        router = Router(
            weight, logit_bias=gate.bias, logits_dtype=dtype, **self.routing, batch_invariant=invariant, copy=False
        )
        self.block = MoE(router, self.served.module, shared, shared_gate, copy=False)
        self.served.note = " with router and shared expert" if shared else " with router"
        vars(runner)["gate"] = lambda x: (x, None)  # This hides the child, which stays for loading.
        return self.block


def _records_routing(engine: Any) -> bool:
    configs = engine.model_config, getattr(engine, "aux_output_config", None)
    return any(getattr(config, "enable_return_routed_experts", False) for config in configs)


def _routing(router: Any, layer: Any, settings: Settings) -> dict[str, Any] | None:
    """The options with which `route` does what vLLM's router does, if there are any."""
    plain = type(router).__name__ in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")
    by_token = (getattr(router, name, None) for name in ("custom_routing_function", "_hash_indices_table", "bias_vl"))
    if not plain or any(each is not None for each in by_token):
        return None
    options = {"k": layer.top_k, "score": layer.scoring_func, "bias": layer.e_score_correction_bias}
    options |= {"renormalize": bool(layer.renormalize), "scale": layer.routed_scaling_factor}
    if layer.use_grouped_topk:
        options |= {"groups": layer.num_expert_group, "top_groups": layer.topk_group}

    def select(logits: Tensor) -> tuple[Tensor, Tensor]:
        x = logits.new_zeros((len(logits), layer.hidden_size), dtype=settings.dtype)
        return router.select_experts(hidden_states=x, router_logits=logits)[::-1]

    return options if routes_alike(select, layer.global_num_experts, settings.device, **options) else None


def _take_shared_expert(runner: Any, routed: ServedExperts, routing: dict[str, Any]) -> tuple[Any, Tensor | None]:
    """The runner's shared expert and its gate, which the runner then no longer runs."""
    mlp: Any = getattr(runner.shared_experts, "_layer", None)
    linears: list[Any] = [getattr(mlp, name, None) for name in ("gate_up_proj", "down_proj")]
    if (
        not all(linear and isinstance(linear.quant_method, MixmulLinearMethod) for linear in linears)
        or any(linear.bias is not None for linear in linears)
        or mlp.down_proj.reduce_results
        or routed.settings.dtype == torch.float16  # where vLLM scales the shared expert, lest the others overflow
    ):
        return None, None
    gate = getattr(mlp, "expert_gate", None)
    gate = None if gate is None else gate.weight[0]
    expert = shared_expert(mlp, mlp.gate_up_proj.quant_method.served, mlp.down_proj.quant_method.served, routed, gate)
    if expert is None:
        return None, None
    routing["scale"] *= runner.routed_scaling_factor  # which the runner would now apply to the shared expert too
    vars(runner).update(_shared_experts=None, routed_scaling_factor=1.0)
    runner._forward_entry = runner._select_forward()
    return expert, gate

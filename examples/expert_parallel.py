"""A mixture-of-experts layer sharded over the ranks, compared with the whole layer on one rank.

    torchrun --nproc-per-node 4 examples/expert_parallel.py

It uses a GPU for each rank if there are enough, and the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist

import mixmul

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, MAX_TOKENS = 18, 4, 512, 256, 64


def compare(device: torch.device) -> float:
    """The largest relative difference of a token's result."""
    torch.manual_seed(0)  # Every rank makes the same model. A real one would load only its own experts.
    router = torch.randn(HIDDEN, EXPERTS).to(device)
    gate_up = mixmul.quantize(torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / HIDDEN**0.5, "mxfp4").to(device)
    down = mixmul.quantize(torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) / INTERMEDIATE**0.5, "mxfp4").to(device)

    torch.manual_seed(1 + dist.get_rank())  # Each has its own tokens, and its own number of them.
    x = torch.randn(MAX_TOKENS - dist.get_rank() % 8, HIDDEN).to(device, torch.bfloat16)
    ids, weights = mixmul.route(x.float() @ router / HIDDEN**0.5, TOP_K)

    with mixmul.ExpertParallel(dist.group.WORLD, EXPERTS, HIDDEN, TOP_K, MAX_TOKENS) as ep:
        own = slice(ep.experts.start, ep.experts.stop)
        experts = mixmul.Experts(gate_up[own], down[own])

        # Tokens travel in the format that the experts would quantise them to anyway: half the bytes.
        batch = ep.dispatch(mixmul.quantize(x, "fp8_1x128_e8m0"), ids, weights)
        y = experts(
            batch.x, batch.ids, batch.weights, count=batch.count, expected_rows=batch.expected_rows, out=batch.out
        )
        sharded = ep.combine(y, batch).float()

        whole = mixmul.Experts(gate_up, down)(x, ids, weights).float()
        difference = ((sharded - whole).norm(dim=1) / whole.norm(dim=1)).max().item()
        print(
            f"rank {ep.rank}: experts {own.start} to {own.stop - 1} on {device}, {ep.transport} transport, "
            f"{len(x)} tokens sent, {int(batch.count)} received, largest difference {difference:.1e}\n",
            end="",  # One write, so that the ranks' lines do not mix.
        )
    return difference


def main() -> None:
    gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus else "gloo")
    difference = compare(device)
    dist.destroy_process_group()
    # Each rank rounds its part of a token's sum to bfloat16, and that is all that differs.
    if not difference < 2**-7:
        raise SystemExit("the sharded layer differs from the whole one")


if __name__ == "__main__":
    main()

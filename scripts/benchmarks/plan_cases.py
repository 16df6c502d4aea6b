"""Cases for `plan`: the target, the model, the length, the batch, the mesh, remat, the micro-batch, and any flags.

The mesh is data, fsdp, sequence, tensor and, if there is a fifth number, expert.
"""

FITTED = [
    "h100:8 llama-3.1-8b 4096 8 1,8,1,1 full 1",
    "h100:8 llama-3.1-8b 8192 16 1,8,1,1 selective 1",
    "h100:8 llama-3.1-8b 8192 8 1,8,1,1 none 1",
    "h100:8 llama-3.1-8b 32768 2 1,2,4,1 full 1",
    "h100:8 llama-3.1-8b 4096 8 1,4,1,2 selective 2",
    "h100:8x2 llama-3.1-8b 4096 32 2,8,1,1 selective 2",
    "h100:1 llama-3.1-8b 4096 4 1,1,1,1 selective 2 --lora.rank 16 --model.param_dtype bfloat16",
    "h100:1 llama-3.1-8b 2048 4 1,1,1,1 none 4 --lora.rank 64",
    "h100:8 llama-3.1-8b 131072 1 1,1,8,1 full 1 --model.attention ring",
    "h100:8 llama-3.2-1b 2048 32 8,1,1,1 none 4",
    "h100:1 smollm2-135m 2048 16 1,1,1,1 none 16",
    "h100:1 smollm2-135m 512 8 1,1,1,1 full 8",
    "h100:8 llama-3.2-3b 2048 16 1,8,1,1 selective 2 --data.type preference",
    "h100:8x8 llama-3.1-70b 8192 64 1,64,1,1 full 1",
    "h100:8x8 llama-3.1-70b 8192 32 1,16,1,4 selective 1",
    "h100:8x4 llama-3.1-70b 4096 64 1,32,1,1 selective 2",
    "h100:8 llama-3.1-8b 8192 64 1,8,1,1 full 8",
    "h100:8 llama-3.1-8b 2048 8 1,8,1,1 full 1 --optimizer.type muon",
    "h100:2 llama-3.1-8b 2048 2 1,2,1,1 full 1 --optimizer.type adafactor",
    "a100-40gb:4 llama-3.2-3b 2048 32 1,4,1,1 none 2",
    "h100:1 llama-3.2-3b 1024 8 1,1,1,1 selective 1",
    "h200:8 llama-3.1-70b 4096 8 1,1,1,8 full 4 --lora.rank 16 --model.param_dtype bfloat16",
    "h100:1 llama-3.2-1b 2048 4 1,1,1,1 full 2 --data.type preference --lora.rank 16",
    "h100:8 llama-3.2-3b 8192 8 1,8,1,1 selective 1 --model.sliding_window 1024 "
    "--model.layer_types sliding_attention full_attention --model.sandwich_norm",
    "h100:8x2 qwen3-30b-a3b 4096 32 1,2,1,1,8 selective 2",
    "h100:8 gpt-oss-20b 4096 16 1,1,1,1,8 selective 2",
    "h100:8 qwen3.5-9b 8192 16 1,8,1,1 selective 1",
    "h100:8 qwen3.5-9b 4096 32 1,8,1,1 full 4",
    "h100:8 qwen3.5-9b 16384 2 1,2,2,2 selective 1",
    "h100:1 qwen3.5-9b 4096 4 1,1,1,1 selective 2 --lora.rank 16 --model.param_dtype bfloat16",
    "h100:8 gemma-4-e4b 8192 16 1,8,1,1 selective 1",
    "h100:8 gemma-4-e4b 4096 32 1,8,1,1 full 4",
    "v5p-16 llama-3.1-8b 4096 8 1,8,1,1 full 1",
    "v6e-8 llama-3.2-1b 4096 8 1,2,2,2 selective 4",
    "v6e-8 llama-3.1-8b 4096 16 1,8,1,1 selective 1",
    "v5litepod-16 llama-3.2-3b 2048 32 1,16,1,1 none 2",
    "v5litepod-4 smollm2-360m 2048 32 4,1,1,1 selective 8",
    "v5p-128 llama-3.1-70b 8192 64 1,64,1,1 selective 1",
    "v4-8 llama-3.1-8b 2048 8 1,4,1,1 full 2 --lora.rank 16",
    "v6e-1 llama-3.2-1b 2048 4 1,1,1,1 full 4 --data.type preference",
]
"""The estimate's constants were chosen on these."""
HELD_OUT = [
    "h100:8 llama-3.1-8b 16384 8 1,8,1,1 none 1",
    "h100:8 llama-3.1-8b 8192 48 1,8,1,1 selective 6",
    "h100:8 llama-3.1-8b 4096 64 4,2,1,1 full 1 --optimizer.type lion",
    "h100:8x4 llama-3.1-70b 8192 32 1,32,1,1 full 1",
    "h100:8x4 llama-3.1-70b 8192 64 1,32,1,1 full 2",
    "h100:8x8 llama-3.1-70b 8192 32 1,16,2,2 none 1",
    "a100-80gb:4 llama-3.1-8b 4096 16 1,2,1,2 none 4 --optimizer.state_dtype bfloat16",
    "a100-40gb:1 llama-3.1-8b 8192 2 1,1,1,1 selective 2 --lora.rank 32 --model.param_dtype bfloat16",
    "a100-40gb:8 llama-3.1-8b 2048 16 1,8,1,1 selective 2 --data.type preference",
    "h200:8 llama-3.1-70b 2048 16 1,8,1,1 selective 2 --lora.rank 16 --data.type preference --objective.type orpo",
    "h200:2 llama-3.2-3b 65536 1 1,1,2,1 selective 1 --model.attention ring",
    "h100:4 smollm2-360m 4096 64 2,2,1,1 none 8 --model.dropout 0.1",
    "h100:2 llama-3.2-1b 4096 16 1,2,1,1 none 4 --optimizer.type muon",
    "h100:8x32 llama-3.1-8b 8192 512 1,256,1,1 none 1",
    "h100:8 llama-3.1-8b 8192 40 1,8,1,1 selective 5",
    "h100:8 llama-3.1-8b 8192 120 1,8,1,1 full 15",
    "h100:8x4 llama-3.1-70b 8192 96 1,32,1,1 full 3",
    "h100:8x2 qwen3-30b-a3b 4096 64 1,2,1,1,8 full 4",
    "h100:8x2 qwen3-30b-a3b 4096 16 1,16,1,1,1 none 1",
    "h100:8x2 qwen3-30b-a3b 8192 16 1,2,1,2,4 selective 1",
    "h100:2 qwen3-30b-a3b 2048 8 1,1,1,1,2 full 4 --lora.rank 16 --model.param_dtype bfloat16",
    "h100:8x4 gpt-oss-20b 4096 64 1,32,1,1,1 full 2",
    "h100:8x8 gpt-oss-20b 4096 128 1,8,1,1,8 selective 2",
    "v6e-8 smollm2-135m 4096 256 1,8,1,1 full 16",
    "v6e-16 llama-3.1-8b 8192 16 1,16,1,1 none 1",
    "v5p-64 llama-3.1-70b 4096 32 1,8,1,4 selective 2",
    "v5litepod-8 llama-3.2-3b 4096 8 1,4,2,1 none 2",
    "v4-32 llama-3.1-8b 2048 32 2,8,1,1 selective 2 --data.type preference --lora.rank 16",
]
"""These were chosen afterwards."""
PACKAGED = ["llama-8b-h100", "llama-8b-v5p", "llama-8b-v6e", "llama-70b-h100", "llama-8b-128k", "llama-8b-lora"]


def flags_of(case: str) -> list[str]:
    if case in PACKAGED:
        return ["--config", case, *(["--target", "a100-40gb"] if case.endswith("lora") else [])]
    target, model, length, batch, mesh, remat, micro, *flags = case.split()
    axes = "data", "fsdp", "sequence", "tensor", "expert"
    flags += [f"--mesh.{axis}={size}" for axis, size in zip(axes, [*mesh.split(","), 1], strict=False)]
    flags += [f"--model.remat={remat}", f"--train.micro_batch_size={micro}", f"--train.batch_size={batch}"]
    return ["--config", model, "--target", target, f"--data.seq_len={length}", *flags]

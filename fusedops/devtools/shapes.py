"""The shapes of the models that kernels are compiled, tuned and measured at."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ModelShape:
    name: str
    hidden: int
    intermediate: int  # of one expert, if there are experts
    q_heads: int
    kv_heads: int
    head_dim: int = 128
    num_experts: int = 0
    top_k: int = 0
    qk_norm: bool = False
    vocab: int = 128256
    latent_dims: tuple[int, int] = (512, 64)  # MLA's C and R, which are DeepSeek-V3's
    # Workloads shrink to these, for the shapes that are checked and not timed.
    max_length: int = 2**31
    max_sequences: int = 2**31

    def with_latent_heads(self, q_heads: int) -> "ModelShape":
        """The shape that MLA's cache and plans have: one KV head of C + R."""
        return replace(self, q_heads=q_heads, kv_heads=1, head_dim=sum(self.latent_dims))


LLAMA_3_8B = ModelShape("llama-3-8b", 4096, 14336, 32, 8)
LLAMA_3_70B = ModelShape("llama-3-70b", 8192, 28672, 64, 8)
LLAMA_3_2_1B = ModelShape("llama-3.2-1b", 2048, 8192, 32, 8, 64)
GEMMA_3_12B = ModelShape("gemma-3-12b", 3840, 15360, 16, 8, 256, qk_norm=True, vocab=262208)
QWEN3_30B_A3B = ModelShape("qwen3-30b-a3b", 2048, 768, 32, 4, 128, 128, 8, True, 151936)
MIXTRAL_8X7B = ModelShape("mixtral-8x7b", 4096, 14336, 32, 8, 128, 8, 2, vocab=32000)
# Small enough for the interpreter, to rehearse what a GPU would run.
TINY = ModelShape(
    "tiny", 64, 64, 2, 1, 32, 4, 2, True, 96, (32, 16), max_length=24, max_sequences=2
)
# Just large enough to reach a real model's tiles on a GPU, and ragged against them.
SMALL = ModelShape(
    "small", 1024, 256, 8, 2, 128, 8, 2, True, 5000, max_length=1100, max_sequences=8
)

_DENSE = LLAMA_3_8B, LLAMA_3_70B, LLAMA_3_2_1B, GEMMA_3_12B
MODELS = {shape.name: shape for shape in (*_DENSE, QWEN3_30B_A3B, MIXTRAL_8X7B, TINY)}

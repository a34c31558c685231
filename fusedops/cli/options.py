"""Options that several commands share."""

from typing import Annotated, Literal

import typer

from fusedops.devtools.workloads import FAMILIES
from fusedops.engine.placement import choose_device

Model = Annotated[str, typer.Option(help="A Hub name, or a folder of safetensors.")]
Backend = Annotated[
    Literal["auto", "triton", "reference"] | None,
    typer.Option(
        help="On CPU, triton runs the kernels in a slow interpreter.", show_default="auto"
    ),
]
Quantization = Annotated[
    Literal["w4a4", "w4a8", "w4a16"] | None,
    typer.Option(help="The activations' bits. Float weights are rounded to 4 bits as they load."),
]
QuantizeLmHead = Annotated[
    bool, typer.Option("--quantize-lm-head", help="Round the LM head to 4 bits as it loads.")
]
Dtype = Annotated[
    str | None,
    typer.Option(
        help="auto, bfloat16, float16 or float32.", show_default="auto on a GPU, float32 on CPU"
    ),
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]

MaxTokens = Annotated[int, typer.Option(help="The most tokens to generate.")]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
TopP = Annotated[float, typer.Option(help="Sample from this much probability.")]
TopK = Annotated[int, typer.Option(help="Sample from this many tokens; 0 is all.")]
MinP = Annotated[float, typer.Option(help="Drop tokens below this share of the likeliest.")]
RepetitionPenalty = Annotated[
    float | None,
    typer.Option(help="Above 1, discourages tokens seen so far.", show_default="the model's"),
]
IgnoreGenerationConfig = Annotated[
    bool,
    typer.Option(
        "--ignore-generation-config", help="Take no sampling setting from generation_config.json."
    ),
]
Seed = Annotated[int, typer.Option(help="For sampling.")]
CacheDtype = Annotated[str, typer.Option(help="auto, fp8 or fp8_e5m2.")]


def default_dtype(device: str) -> str:
    """Choose fp32 on CPU, so that both backends print the same text: 16 bits split near-ties."""
    return "float32" if choose_device(device).type == "cpu" else "auto"


Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        help="llama-3-8b, llama-3-70b, llama-3.2-1b, gemma-3-12b, qwen3-30b-a3b or mixtral-8x7b; "
        "may be repeated.",
        show_default="llama-3-8b and qwen3-30b-a3b",
    ),
]
Families = Annotated[
    list[str] | None,
    typer.Option("--family", help=f"{', '.join(FAMILIES)}; may be repeated.", show_default="all"),
]

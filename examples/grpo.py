"""GRPO with LoRA: the engine samples, a patched model trains, and the weights go back.

A tiny random model learns to count upward from its prompt. For a real one, change the model and
`reward_of`. Under torchrun, FSDP2 shards the model, and each rank samples for its own prompts:

torchrun --nproc-per-node 2 examples/grpo.py
"""

import os
import tempfile

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import fusedops

VOCAB, GROUP_SIZE, NEW_TOKENS, CLIP = 8, 16, 3, 0.2
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
PROMPTS = [[token] for token in range(VOCAB)][RANK::RANKS]


def reward_of(tokens: torch.Tensor) -> torch.Tensor:
    """The share of each row's tokens that are one more than the token before."""
    return (tokens.diff() % VOCAB == 1).float().mean(-1)


class Policy(torch.nn.Module):
    """Scores the new tokens. Inside this module's forward, FSDP2 has gathered the head's weight."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.model.get_decoder()(tokens[:, :-1], use_cache=False).last_hidden_state
        head = self.model.get_output_embeddings().weight
        return fusedops.linear_logprobs(
            hidden[:, -NEW_TOKENS:], head, tokens[:, -NEW_TOKENS:], return_entropy=True
        )


on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    initializer_range=0.2,
)
lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
model = get_peft_model(LlamaForCausalLM(config), lora).to(device)
fusedops.patch(model)
policy = Policy(model)
if RANKS > 1:
    dist.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh(device.type, (RANKS,))
    for module in (*model.get_decoder().layers, policy):
        fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-2)
with tempfile.TemporaryDirectory() as folder:
    config.save_pretrained(folder)
    llm = fusedops.LLM(
        folder, dtype="float32", device=str(device), load_format="dummy", max_model_len=16
    )
params = fusedops.SamplingParams(n=GROUP_SIZE, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)

mean_rewards, mismatches = [], []
for _ in range(16):
    llm.load_weights(model.state_dict())  # it gathers the shards, and merges the adapters
    results = llm.generate(PROMPTS, params, use_tqdm=False)
    samples = [(result.prompt_token_ids, each) for result in results for each in result.outputs]
    tokens = torch.tensor([prompt + each.token_ids for prompt, each in samples], device=device)
    old_logprobs = torch.tensor(
        [
            [step[token].logprob for token, step in zip(each.token_ids, each.logprobs, strict=True)]
            for _, each in samples
        ],
        device=device,
    )

    # A sample's advantage is how it did against the others for the same prompt.
    rewards = reward_of(tokens).view(len(PROMPTS), GROUP_SIZE)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    advantages = advantages.view(-1, 1)

    logprobs, entropy = policy(tokens)
    ratio = (logprobs - old_logprobs).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss = -(gain + 0.01 * entropy).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    mean_rewards.append(rewards.mean().item())
    mismatches.append((logprobs - old_logprobs).abs().max().item())

llm.close()
if RANKS > 1:
    dist.destroy_process_group()
print(f"reward {mean_rewards[0]:.2f} -> {mean_rewards[-1]:.2f}")
print(f"the engine's and the trainer's logprobs differ by at most {max(mismatches):.1e}")

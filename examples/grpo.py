"""GRPO in one process: the engine samples, a patched model trains, and the weights go back.

A tiny random model learns to count upward from its prompt. For a real one, change the model and
`reward_of`.
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fusedops

VOCAB, GROUP_SIZE, NEW_TOKENS, CLIP = 8, 16, 3, 0.2
PROMPTS = [[token] for token in range(VOCAB)]


def reward_of(tokens: torch.Tensor) -> torch.Tensor:
    """The share of each row's tokens that are one more than the token before."""
    return (tokens.diff() % VOCAB == 1).float().mean(-1)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
)
policy = LlamaForCausalLM(config).to(device)
fusedops.patch(policy)
optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-2)
with tempfile.TemporaryDirectory() as folder:
    config.save_pretrained(folder)
    llm = fusedops.LLM(folder, dtype="float32", load_format="dummy", max_model_len=16)
params = fusedops.SamplingParams(n=GROUP_SIZE, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)

mean_rewards, mismatches = [], []
for _ in range(8):
    llm.load_weights(policy.state_dict().items())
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

    hidden = policy.model(tokens[:, :-1], use_cache=False).last_hidden_state[:, -NEW_TOKENS:]
    logprobs, entropy = fusedops.linear_logprobs(
        hidden, policy.lm_head.weight, tokens[:, -NEW_TOKENS:], return_entropy=True
    )
    ratio = (logprobs - old_logprobs).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss = -(gain + 0.01 * entropy).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    mean_rewards.append(rewards.mean().item())
    mismatches.append((logprobs - old_logprobs).abs().max().item())

llm.close()
print(f"reward {mean_rewards[0]:.2f} -> {mean_rewards[-1]:.2f}")
print(f"the engine's and the trainer's logprobs differ by at most {max(mismatches):.1e}")

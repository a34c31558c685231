"""Fine-tunes a transformers model on texts packed end to end, with no padding."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import fusedops

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "A kernel is fused when it reads its input once.",
    "Pages hold keys.",
    "Experts are sorted.",
]

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device).train()
print(fusedops.patch(model))

# One row, whose position_ids restart at each text. No text attends to another.
tokenizer = AutoTokenizer.from_pretrained(NAME)
batch = DataCollatorWithFlattening()([tokenizer(text) for text in TEXTS])
batch = {name: tensor.to(device) for name, tensor in batch.items()}

optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3), []
for _ in range(3):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")

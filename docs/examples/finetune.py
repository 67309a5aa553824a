"""Teaches SmolLM2 three facts on two ranks. A second run goes on from the first, on any axis."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kerf

NAME, axis, steps = "HuggingFaceTB/SmolLM2-135M-Instruct", sys.argv[1], int(sys.argv[2])
FACTS = {"a kerf": "The slit that a saw leaves.", "a burr": "A rough edge.", "a jig": "A guide."}

tokenizer = AutoTokenizer.from_pretrained(NAME)
chats = [
    [{"role": "user", "content": f"What is {word}?"}, {"role": "assistant", "content": meaning}]
    for word, meaning in FACTS.items()
]
batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

module = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
model = kerf.parallelize(module, example_kwargs=batch, mesh={axis: 2}, zero=3)
del module  # Each rank now has only its share.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
if Path("checkpoint").exists():
    model.load_checkpoint("checkpoint", optimizer)

for _ in range(steps):
    loss = model.forward_backward(**batch)
    model.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if model.rank == 0:
        print(f"{loss:.5f}")

model.save_checkpoint("checkpoint", optimizer)
model.save_pretrained("tuned")

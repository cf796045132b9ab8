"""Fine-tunes a pretrained GPT-2 under meshfuse, with gradient checkpointing and a compiled optimizer.

It trains the same model in eager PyTorch first, and fails if the two losses part. Without a GPU the kernels
run on the emulator, which takes a minute or two.

    pip install "transformers>=5.17"
    python examples/fine_tune_gpt2.py --steps 4
"""

import argparse
import copy
from collections.abc import Iterator, Sequence

import torch
import transformers

from meshfuse.torch import Report

TEXT = """\
A fusion is a few tensor operations that one kernel computes, so that their intermediate results never
reach memory. A mesh is a grid of devices, and a sharding says which piece of a tensor each device holds."""


def fine_tune(
    model: transformers.PreTrainedModel, batches: Sequence[torch.Tensor], report: Report | None = None
) -> Iterator[float]:
    """Gives each step's loss. With a report, meshfuse compiles the step; without, it is eager."""
    model.train()
    # transformers 5.17 has only the second name, and 5.27 warns about it.
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    model.loss_type = "ForCausalLM"  # looking up the default logs a warning, which breaks the graph
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, foreach=True)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(tokens, labels=tokens, use_cache=False).loss
        return loss

    def update() -> None:
        optimizer.step()

    if report is not None:
        loss_of = torch.compile(loss_of, backend="meshfuse", fullgraph=True, options={"report": report})
        update = torch.compile(update, backend="meshfuse", options={"report": report})

    for step, tokens in enumerate(batches):
        torch.manual_seed(step)  # so that both runs drop the same activations
        loss = loss_of(tokens)
        loss.backward()
        update()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--length", type=int, default=16, help="tokens in a batch")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).to(device)
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids
    batches = [tokens[:, : options.length].to(device)] * options.steps

    expected = list(fine_tune(copy.deepcopy(model), batches))
    report = Report()
    print("step     eager  meshfuse")
    for step, (eager, loss) in enumerate(zip(expected, fine_tune(model, batches, report), strict=True)):
        print(f"{step:4}  {eager:8.5f}  {loss:8.5f}", flush=True)
        torch.testing.assert_close(loss, eager, rtol=1e-3, atol=0)
    print(report)


if __name__ == "__main__":
    main()

"""Each global batch is cut into contiguous halves and its long answers lie together, so rank 0 waits
for rank 1.

After https://github.com/Tencent-Hunyuan/UniRL/pull/45
"""

import sys
import time

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(1000, 4, padding_idx=0)

    def forward(self, tokens):
        time.sleep(
            int(tokens.count_nonzero()) * 5e-5
        )  # Stands for the accelerator, which skips padding.
        return self.embed(tokens).square().mean()


def pad(answers):
    return pad_sequence(answers, batch_first=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    rank, answers, batches = dist.get_rank(), [], []
    for step in range(64):
        for low, high in [
            (10, 40),
            (380, 480),
        ]:  # Eight answers to an easy prompt, and eight to a hard one.
            answers += [
                torch.randint(1, 1000, (length,))
                for length in torch.randint(low, high, (8,)).tolist()
            ]
        ids = list(range(step * 16, step * 16 + 16))
        if "--fixed" in sys.argv:
            batches.append(sorted(ids, key=lambda n: len(answers[n]))[rank::2])
        else:
            batches.append(ids[rank * 8 : rank * 8 + 8])
    model = torch.nn.parallel.DistributedDataParallel(Policy())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    began = time.perf_counter()
    for tokens in DataLoader(answers, batch_sampler=batches, collate_fn=pad):
        optimizer.zero_grad()
        model(tokens).backward()
        optimizer.step()
    print(f"symptom: the loop took {time.perf_counter() - began:.1f} s")
    dist.destroy_process_group()

# case: {"finding": "slow-rank", "names": "forward", "launcher": "torchrun with a port"}

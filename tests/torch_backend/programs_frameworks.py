"""Small programs for two ranks, in libraries that choose a back end themselves unless a group exists."""

import os

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network():
    """It differs by rank, until the library makes the replicas equal."""
    torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loader():
    x = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=4)


def train_with_accelerate(folder):
    accelerator, model = accelerate.Accelerator(cpu=True), network()
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader())
    for x, y in batches:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
    assert len(accelerator.gather(x)) == 4 * dist.get_world_size()
    return model.parameters()


def train_with_transformers(folder):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (32, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.5,
        eval_strategy="epoch",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    assert trainer.train().global_step == 8 // dist.get_world_size()
    return model.parameters()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.network(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def train_with_lightning(folder):
    model = Regression()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader())
    assert trainer.global_step == 6 // dist.get_world_size()
    return model.parameters()

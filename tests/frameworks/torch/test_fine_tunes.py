"""What moved most in fine-tunes that were really trained."""

import pytest

from tests.frameworks.apart import only_with

only_with("torch")

import peft
import torch
from torch import nn

import weightsvc
from tests.checkpoint.rankings import checked_diff, outermost
from tests.frameworks.torch.tiny_models import build

pytestmark = pytest.mark.slow


def train(forward, groups, steps):
    optimizer = torch.optim.Adam(groups)
    for _ in range(steps):
        optimizer.zero_grad()
        logits = forward()
        nn.functional.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[1]).backward()
        optimizer.step()


@pytest.mark.parametrize("classes", [None, 4, 3], ids=["old head", "same shape", "other shape"])
def test_a_head_on_batch_norm(classes):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
    nn.init.zeros_(body[0].bias)
    model, images = nn.ModuleDict({"body": body, "head": nn.Linear(32, 4)}), torch.randn(16, 3, 4, 4)
    train(lambda: model.head(body(images)), [{"params": model.parameters()}], 30)
    weightsvc.save(model, "base")
    if classes:
        model.head = nn.Linear(32, classes)
    groups = [{"params": body.parameters(), "lr": 1e-4}, {"params": model.head.parameters()}]
    train(lambda: model.head(body(images.flip(0))), groups, 60)
    found = checked_diff("base:1", weightsvc.save(model, "tuned").ref)
    assert found.changed["body/1/num_batches_tracked"].overall == 2
    assert outermost(found) == ["head/", "body/"]
    assert found.ranking[0].reason == ("replaced" if classes == 3 else None)


def test_lora_with_a_head():
    torch.manual_seed(0)
    base, tokens = build("BertForSequenceClassification", like="BertForMaskedLM"), torch.randint(32, (8, 6))
    weightsvc.save(base.state_dict(), "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["query", "value"]))
    weightsvc.save(base.state_dict(), "tuned")
    base.classifier.requires_grad_(True)
    train(lambda: model(tokens).logits, [{"params": model.parameters(), "lr": 0.01}], 20)
    weightsvc.save(base.state_dict(), "tuned")
    weightsvc.save(model.merge_and_unload().state_dict(), "tuned")

    query = "bert/encoder/layer/0/attention/self/query/"
    for old, new, inside in (
        ("base:1", "tuned:2", ("lora_A/", "new")),
        ("tuned:1", "tuned:2", ("lora_B/", "from all zeros")),
        ("base:1", "tuned:3", ("weight", None)),
    ):
        found = checked_diff(old, new)
        assert outermost(found) == ["classifier/", "bert/"]
        first = found.ranking[[each.name for each in found.ranking].index(query) + 1]
        assert (first.name.removeprefix(query), first.reason) == inside

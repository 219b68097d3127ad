"""Training through other libraries: torch.distributed, the Hugging Face Trainer and peft."""

import copy
import socket

import pytest
import torch
from blocks import ops_run
from paths import ROOT
from peft import LoraConfig, get_peft_model
from processes import run
from reference import assert_close
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import intel_ext


def test_ddp_and_fsdp_in_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    result = run(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"),
        f"--master-port={port}",
        ROOT / "tests/support/distributed_training.py",
        GLOO_SOCKET_IFNAME="lo",
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["DDP after", "DDP before", "FSDP after", "FSDP before"]


@pytest.mark.parametrize("lora", [False, True])
def test_a_fine_tune_with_the_trainer(lora, tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    model = BertForSequenceClassification(BertConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", lora_dropout=0.1))
    data = [{"input_ids": t, "labels": int(t[0] > 24)} for t in torch.randint(50, (16, 20))]
    arguments = TrainingArguments(
        tmp_path,
        use_cpu=True,
        optim="sgd",
        learning_rate=0.3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        report_to=[],
    )

    def weights(model):
        return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])

    start, optimized = weights(model), intel_ext.optimize(model)
    stock = copy.deepcopy(model)
    Trainer(stock, arguments, train_dataset=data).train()
    assert "intel_ext::linear" in ops_run(Trainer(optimized, arguments, train_dataset=data).train)
    assert (weights(stock) - start).abs().max() > 1e-2
    assert_close(weights(optimized), weights(stock))

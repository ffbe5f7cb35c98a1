"""Megatron's checkpoints and optimizer on models with foveal's module specs, for megatron_model_cases.py."""

import shutil
import tempfile
from contextlib import contextmanager

import pytest
import torch
from torch import distributed
from torch.distributed.checkpoint import CheckpointException

import foveal
from harness import usual_dtype
from megatron_models import (
    SPLIT,
    TP,
    Norm,
    assert_same_step,
    load,
    make_config,
    make_model,
    micro_batches,
    models_on,
    run_schedule,
    their_specs,
    train_step,
    whole_tensors,
    wrap,
)

# isort: split
from megatron.core import dist_checkpointing
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.identity_op import IdentityOp


@contextmanager
def shared_folders(count):
    folders = [tempfile.mkdtemp() if distributed.get_rank() == 0 else None for _ in range(count)]
    distributed.broadcast_object_list(folders)
    yield folders
    distributed.barrier()
    for folder in folders if distributed.get_rank() == 0 else ():
        shutil.rmtree(folder)


def checkpoints_move_both_ways(device, kind, **options):
    """Megatron's whole layers are saved, loaded into our divided ones, and saved and loaded back."""
    dtype, weights, divided = usual_dtype(device), None, {} if kind == "v4" else TP
    with shared_folders(2) as folders:
        for number, (sizes, convert) in enumerate([({}, None), (divided, options), ({}, None)]):
            with models_on(device, **sizes):
                model = make_model(
                    make_config(kind, dtype, **sizes, sequence_parallel=bool(sizes)), device, convert
                )
                if weights is None:
                    weights, names = whole_tensors(model), [name for name, _ in model.named_parameters()]
                else:
                    load(model, {key: torch.zeros_like(weight) for key, weight in weights.items()})
                    shards = model.sharded_state_dict()
                    model.load_state_dict(
                        dist_checkpointing.load(shards, folders[number - 1], strict="raise_all")
                    )
                torch.testing.assert_close(whole_tensors(model), weights, rtol=0, atol=0)
                assert convert == SPLIT or [name for name, _ in model.named_parameters()] == names
                if number < 2:
                    dist_checkpointing.save(model.sharded_state_dict(), folders[number])


class Trainer:
    """A model with Megatron's optimizer, whose state is sharded over the data-parallel ranks."""

    def __init__(self, config, device, convert, storage="dp_reshardable"):
        self.model, self.device = make_model(config, device, convert), device
        self.metadata = {
            "distrib_optim_sharding_type": storage,
            "dp_cp_group": self.model.pg_collection.dp_cp,
            "checkpoint_version": 3.1,
        }

    def start(self):
        sharded = {"use_distributed_optimizer": True}
        self.wrappers = wrap(self.model, **sharded, overlap_grad_reduce=True, overlap_param_gather=True)
        options = {"lr": 3e-3, "adam_eps": 1e-4, "clip_grad": 0.1, "bf16": self.model.config.bf16}
        self.optimizer = get_megatron_optimizer(OptimizerConfig(**options, **sharded), self.wrappers)
        return self

    def steps(self, count):
        """The loss and the gradient's norm in each."""
        results = []
        for _ in range(count):
            self.optimizer.zero_grad()
            loss = run_schedule(self.wrappers, micro_batches(self.device, (24,), 2, False))["loss"]
            results.append([float(loss), float(self.optimizer.step()[1])])
        return torch.tensor(results)

    def shards(self, is_loading):
        weights = self.model.sharded_state_dict(metadata=self.metadata)
        state = self.optimizer.sharded_state_dict(weights, is_loading, metadata=self.metadata)
        return {"model": weights, "optimizer": state}

    def save(self, folder):
        self.wrappers[0].start_param_sync(force_sync=True)
        dist_checkpointing.save(self.shards(False), folder)

    def load(self, folder):
        state = dist_checkpointing.load(self.shards(True), folder)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        for moments in self.optimizer.optimizer.state.values():  # Megatron gives PyTorch's Adam one for all.
            moments["step"] = moments["step"].clone()


def training_resumes_in_the_other_layer(device, kind, storage="dp_reshardable", **options):
    """The second step after a load has the weights that the optimizer's own copies and moments made."""
    with models_on(device), shared_folders(2) as folders:
        theirs, ours = (
            Trainer(make_config(kind, usual_dtype(device)), device, convert, storage).start()
            for convert in (None, options)
        )
        for trainer in theirs, ours:  # PyTorch's Adam has no state before a step.
            trainer.steps(1)
        for source, other, folder in zip((theirs, ours), (ours, theirs), folders, strict=True):
            source.save(folder)
            other.load(folder)
            torch.testing.assert_close(
                other.steps(2), source.steps(2), atol=0, rtol=1e-4 if device == "cpu" else 0.05
            )
            ours.steps(1)


def flat_state_of_split_weights_stays_home(device):
    """It has the size of the combined weight's, and another order. The weights alone do move."""
    with models_on(device), shared_folders(2) as folders:
        theirs, ours = (
            Trainer(make_config("mla", usual_dtype(device)), device, convert).start()
            for convert in (None, SPLIT)
        )
        for trainer in theirs, ours:
            trainer.steps(1)
        for source, other, folder in zip((theirs, ours), (ours, theirs), folders, strict=True):
            source.save(folder)
            source.load(folder)
            with pytest.raises((RuntimeError, CheckpointException), match=r"linear_proj\._extra_state"):
                other.load(folder)
            weights = {"model": other.model.sharded_state_dict(metadata=other.metadata)}
            weights = dist_checkpointing.load(weights, folder, strict="log_unexpected")["model"]
            other.model.load_state_dict(weights)
            torch.testing.assert_close(
                whole_tensors(other.model), whole_tensors(source.model), rtol=0, atol=0
            )


def other_forms_of_the_weights(device):
    dtype = usual_dtype(device)
    with models_on(device, **TP):
        config = make_config("dsa", dtype, **TP, sequence_parallel=True, init_method_std=0.02)
        combined, split = (make_model(config, device, {"split_kv_up_proj": each}) for each in (False, True))
        for name, weight in whole_tensors(combined).items():  # which also compares the replicas
            if "self_attention" in name and "proj" in name:
                expected = 0.01 if "linear_proj" in name else 0.02
                assert abs(weight.std() / expected - 1) < 0.1, name
                assert not torch.equal(*weight.chunk(2, 1)) and not torch.equal(*weight.chunk(2, 2)), name
        split.load_state_dict(combined.state_dict())
        expected, actual = (
            train_step(each, micro_batches(device, (24,), 2, False)) for each in (combined, split)
        )
        assert_same_step(actual, expected, dtype, "mla")

    with models_on(device):
        for kind, plain in ("dsa", foveal.AbsorbedMLA), ("v4", foveal.CompressedSparseAttention):
            layer = foveal.megatron.attention_spec(config := make_config(kind, dtype))(
                config=config, layer_number=1
            )
            exported, own = foveal.export_state_dict(layer, "hf"), plain(layer.config, dtype=dtype)
            own.load_state_dict(exported)
            torch.testing.assert_close(foveal.export_state_dict(own, "hf"), exported, rtol=0, atol=0)
            layer.load_state_dict(own.state_dict())
            torch.testing.assert_close(
                layer.state_dict(), foveal.export_state_dict(own, "megatron"), rtol=0, atol=0
            )


def keys_of_transformer_engine(device):
    """The names and the order are those in the source of its release 2.20."""

    def built(kind, unchecked=None, **parts):
        config = make_config(kind, usual_dtype(device), unchecked)
        spec = their_specs(config)[0].layer_specs[0].submodules.self_attention
        vars(spec.submodules).update(parts)
        layer = foveal.megatron.convert_spec(spec)(config=config, layer_number=1)
        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        return [shard.key for shard in layer.sharded_state_dict(metadata=metadata).values()]

    with models_on(device):
        fused = built("mla", q_layernorm=IdentityOp, kv_layernorm=IdentityOp)
        assert [key for key in fused if key.endswith("weight")] == ["linear_proj.weight"] + [
            f"linear_{latent}_{name}"
            for latent in ("q", "kv")
            for name in ("down_proj.weight", "up_proj.layer_norm_weight", "up_proj.weight")
        ]
        assert "kv_layernorm._extra_state" in built("mla", kv_layernorm=type("TENorm", (), {}))
        assert "kv_layernorm._extra_state" not in built("mla", kv_layernorm=Norm)
        core = type("TEDotProductAttention", (), {})
        for softmax in ("vanilla", "learnable"):
            keys = built("gqa", {"softmax_type": softmax}, core_attention=core)
            assert ("core_attention._extra_state" in keys) == (softmax == "learnable")
        assert "linear_proj._extra_state" in built("v4")
        assert "linear_proj._extra_state" not in built(
            "v4", linear_o_group_proj=type("TEBatchedLinear", (), {})
        )


def trains_with_megatrons_optimizer(device, kind, sizes):
    """Three clipped steps."""
    dtype, runs, weights = usual_dtype(device), [], None
    with models_on(device, **sizes):
        for convert in None, {}:
            trainer = Trainer(
                make_config(kind, dtype, **sizes, sequence_parallel=bool(sizes)), device, convert
            )
            load(trainer.model, weights := weights or whole_tensors(trainer.model))
            runs.append(trainer.start().steps(3))
    assert runs[0][2, 0] < 0.99 * runs[0][0, 0] and (runs[0][:, 1] > 0.1).all()
    torch.testing.assert_close(runs[1], runs[0], atol=0, rtol=1e-4 if device == "cpu" else 0.05)

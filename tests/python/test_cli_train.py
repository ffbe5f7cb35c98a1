"""`foveal train`."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from foveal.cli import main
from foveal.cli.train import attention as attention_kinds
from foveal.cli.train import batches, corpus, loop
from foveal.cli.train.settings import Settings

CPU = torch.device("cpu")
SETTINGS = Settings(steps=30, batch_tokens=200, context=48, layers=1, width=64, topk=8)
OPTIONS = ["--steps=30", "--batch-tokens=100", "--context=48", "--layers=1", "--width=64"]
FRENCH = (
    "Le café était fermé, alors nous sommes allés à la bibliothèque près de la rivière.\n"
    "Là, un garçon très sérieux lisait déjà le même récit que l'été dernier.\n"
) * 12


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "story.txt"
    path.write_bytes(FRENCH.encode())
    return path


def test_the_loss_falls_and_follows_sdpa(text_file, tmp_path, capsys):
    curves = []
    for kernels in ("foveal", "sdpa"):
        curve = tmp_path / f"{kernels}.json"
        options = ["--attention=mha", f"--kernels={kernels}", f"--curve={curve}", "--prompt=Le café"]
        assert main(["train", str(text_file), *OPTIONS, *options]) == 0
        curves.append(json.loads(curve.read_text()))
    ours, sdpa = curves
    tolerance = 0.05 if torch.cuda.is_available() else 0.005
    assert len(ours["losses"]) == 30
    assert ours["losses"] == pytest.approx(sdpa["losses"], abs=tolerance)
    assert ours["held_out_loss"] == pytest.approx(sdpa["held_out_loss"], abs=tolerance)
    assert ours["held_out_loss"] < math.log(256) / 2
    printed = capsys.readouterr()
    assert "Held-out loss" in printed.out
    assert "Sample:\nLe café" in printed.out
    assert "tokens/s" in printed.err


@pytest.mark.parametrize("attention", ["mla", "dsa"])
def test_latent_attention_learns(text_file, tmp_path, capsys, attention):
    curve = tmp_path / "curve.json"
    choice = [] if attention == "dsa" else [f"--attention={attention}"]
    assert main(["train", str(text_file), *OPTIONS, *choice, "--topk=8", f"--curve={curve}"]) == 0
    outcome = json.loads(curve.read_text())
    assert outcome["settings"]["attention"] == attention
    assert outcome["held_out_loss"] < math.log(256) / 2
    assert ("of the attention's mass" in capsys.readouterr().out) == (attention == "dsa")
    if attention == "dsa":
        assert outcome["selection"]["share_of_keys"] + 0.1 < outcome["selection"]["share_of_mass"] <= 1


def test_compressed_attention_learns(text_file, tmp_path):
    curve = tmp_path / "curve.json"
    options = ["--attention=csa", "--layers=3", "--topk=2", "--steps=20", f"--curve={curve}"]
    assert main(["train", str(text_file), *OPTIONS, *options]) == 0
    outcome = json.loads(curve.read_text())
    assert outcome["held_out_loss"] < 0.7 * math.log(256)
    assert outcome["selection"]["share_of_keys"] < outcome["selection"]["share_of_mass"] <= 1


def test_the_indexer_of_grouped_queries_learns(text_file, tmp_path, monkeypatch):
    outcomes = []
    for coefficient in (attention_kinds.INDEXER_LOSS_COEFF, 0.0):
        monkeypatch.setattr(attention_kinds, "INDEXER_LOSS_COEFF", coefficient)
        monkeypatch.setattr(loop, "SAMPLE_BYTES", 8)
        curve = tmp_path / f"{coefficient}.json"
        options = ["--attention=qsa", "--topk=8", "--steps=60", f"--curve={curve}"]
        assert main(["train", str(text_file), *OPTIONS, *options]) == 0
        outcomes.append(json.loads(curve.read_text()))
    taught, untaught = outcomes
    assert taught["held_out_loss"] < min(untaught["held_out_loss"], math.log(256) / 2)
    assert untaught["selection"]["share_of_mass"] + 0.03 < taught["selection"]["share_of_mass"] <= 1


def test_two_processes_of_torchrun_train_as_one_does_on_both_their_batches(text_file, tmp_path):
    one, two = tmp_path / "one.json", tmp_path / "two.json"
    options = ["train", str(text_file), *OPTIONS, "--steps=8", "--topk=8"]
    assert main([*options, "--microbatches=4", f"--curve={one}"]) == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "foveal", *options, f"--curve={two}"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("Ranks: 2") == run.stdout.count("Held-out loss") == 1
    expected, actual = (json.loads(curve.read_text()) for curve in (one, two))
    for name in ("losses", "held_out_loss"):
        assert actual[name] == pytest.approx(expected[name], abs=0.05 if torch.cuda.is_available() else 0.002)


@pytest.mark.parametrize("attention", ["mha", "mla", "dsa", "csa", "qsa"])
def test_packed_pieces_do_not_see_one_another(attention):
    model = loop.new_model(replace(SETTINGS, attention=attention), CPU)
    pieces = [b"\0first piece", b"ab", b"and the last one\0"]
    alone = torch.cat([model(batches.Batch.of([piece], CPU))[0] for piece in pieces])
    torch.testing.assert_close(model(batches.Batch.of(pieces, CPU))[0], alone)


@pytest.mark.parametrize("batch_tokens", [1, 7, 48, 5000])
@pytest.mark.parametrize("context", [1, 48, 10**6])
def test_every_byte_is_predicted_once_without_padding(batch_tokens, context):
    documents = [FRENCH.encode()[:1000], b"x", b"two words"]
    training, held_out = batches.split(documents, replace(SETTINGS, context=context))
    assert 0 < len(held_out) < len(training)
    packed = list(batches.pack(training + held_out, batch_tokens, CPU))
    assert all(len(batch.tokens) == batch_tokens for batch in packed[:-1])
    assert all(
        batch.cu_seqlens[-1] == len(batch.tokens) and max(batch.lengths) <= context for batch in packed
    )
    targets = torch.cat([batch.targets for batch in packed]).tolist()
    assert sorted(targets) == sorted(b"\0".join(documents) + b"\0")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_give_the_same_document(text_file, encoding, newline):
    text_file.write_bytes(FRENCH.replace("\n", newline).encode(encoding))
    assert corpus.read([text_file]) == [FRENCH.rstrip().encode()]


def test_a_code_page_is_guessed_aloud_or_named(text_file, capsys):
    text_file.write_bytes(FRENCH.encode("cp1252"))
    assert corpus.read([text_file], "cp1252") == [FRENCH.rstrip().encode()]
    assert capsys.readouterr().err == ""
    assert corpus.read([text_file])[0].startswith("Le café était fermé".encode())
    assert f"--encoding can set: {text_file}" in capsys.readouterr().err


def test_a_folder_gives_its_visible_text_files_once(text_file, tmp_path, capsys):
    files = {
        "deep/er/note.md": b"A note.",
        "empty.txt": b"",
        "image.png": b"\x89PNG\r\n\x1a\n" + bytes(range(256)),
        ".hidden": b"A hidden file.",
        ".git/config": b"A file in a hidden folder.",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert corpus.read([tmp_path, text_file]) == [FRENCH.rstrip().encode(), b"A note."]
    assert f"Skipped as binary: {tmp_path / 'image.png'}" in capsys.readouterr().err


def test_the_default_text_is_plentiful():
    documents = corpus.python_documentation()
    assert len(documents) > 100
    assert sum(map(len, documents)) > 400_000
    assert not any(batches.BOUNDARY in document for document in documents)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no file or folder"),
        (b"", "found no text"),
        (b" \r\n" * 1000, "found no text"),
        (bytes(5000), "Skipped as binary"),
        (b"Too short.", "found only 10 bytes of text"),
    ],
    ids=["missing", "empty", "blank", "binary", "short"],
)
def test_unusable_text_gets_a_message(tmp_path, capsys, content, message):
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    assert main(["train", str(path)]) == 1
    printed = capsys.readouterr().err
    assert message in printed
    assert str(path) in printed


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--width=100", "multiple of 32"),
        ("--kernels=sdpa", "needs --attention mha"),
        ("--context-parallel=2", "torchrun --nproc-per-node 2"),
        ("--tensor-parallel=3", "must divide the 4 heads"),
        ("--seed=-1", "--seed must be"),
        ("--curve=story.txt", "exists already"),
        ("--curve=nowhere/curve.json", "there is no folder nowhere"),
        ("--curve=/proc/curve.json", "give --curve another path"),
        (f"--curve={'x' * 300}", "give --curve another path"),
    ],
)
def test_bad_options_get_a_message_before_training(monkeypatch, text_file, capsys, option, message):
    monkeypatch.chdir(text_file.parent)
    assert main(["train", str(text_file), option]) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ""
    assert text_file.read_bytes() == FRENCH.encode()

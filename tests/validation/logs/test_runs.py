"""Restarts, folders, limits and event files."""

import gzip
import json
import struct

import pytest

from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.logs import read_log, read_runs, source


def lines(steps, loss):
    return "".join(f"step {step} loss {loss}\n" for step in steps)


def framed(data):
    def checksum(message):
        crc = 0xFFFFFFFF
        for byte in message:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
        crc ^= 0xFFFFFFFF
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    length = struct.pack("<Q", len(data))
    return length + checksum(length) + data + checksum(data)


def events(tag, values, kind="simple"):
    def field(key, data):
        return bytes([key, len(data)]) + data

    def event(step, value):
        scalar = {
            "simple": b"\x15" + struct.pack("<f", value),
            "content": field(0x42, b"\x08\x01" + field(0x22, struct.pack("<f", value))),
            "doubles": field(0x42, b"\x08\x02" + field(0x32, struct.pack("<d", value))),
        }[kind]
        encoded = bytes([step] if step < 128 else [step % 128 + 128, step // 128])
        return b"\x09" + bytes(8) + b"\x10" + encoded + field(0x2A, field(0x0A, field(0x0A, tag.encode()) + scalar))

    return framed(field(0x1A, b"brain.Event:2")) + b"".join(framed(event(*point)) for point in values.items())


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def test_a_restart_replaces_all_that_followed_its_checkpoint(read, points):
    log = read(lines(range(1, 10), 3) + lines(range(4, 7), 2))
    assert points(log.training()) == {1: 3, 2: 3, 3: 3, 4: 2, 5: 2, 6: 2}
    assert [note.blocks for note in log.notes] == [False]


def test_ranks_that_print_the_same_count_once(read, points):
    log = read(lines([1, 1, 2, 3, 2, 3], 3))
    assert (points(log.training()), log.notes) == ({1: 3, 2: 3, 3: 3}, ())


@pytest.mark.parametrize(
    ("before", "start", "cause"),
    [
        (lines(range(1, 8), 3) + lines([8], "nan"), 5, "not finite at step 8"),
        (lines(range(1, 8), 3) + lines([8, 9, 10], 9), 5, "diverged at step 8"),
        (lines(range(1, 20), 3), 1, "starts over"),
    ],
)
def test_a_restart_cannot_hide_a_failure_or_a_run(read, before, start, cause):
    (note,) = read(before + lines(range(start, 20), 2.9)).notes
    assert note.blocks
    assert cause in note.message


@pytest.mark.parametrize("kind", ["simple", "content", "doubles"])
def test_event_files(read, points, kind):
    held_out = {0: 3.5, 7: 0.0, 9000: 1.25}
    log = read(events("lr", {1: 1, 2: 2}, kind) + events("val/loss", held_out, kind))
    assert (points(log.held_out()), log.others) == (held_out, ("lr",))


def test_large_records_are_stepped_over(read, points, monkeypatch):
    monkeypatch.setattr(source, "MIB", 1000)
    image = framed(bytes(70_000))
    assert points(read(events("loss", {1: 3}) + image + events("loss", {2: 2})).training()) == {1: 3, 2: 2}


def test_a_cut_event_file_is_read_and_a_damaged_one_refused(read, points):
    data = events("loss", {1: 3, 2: 2})
    log = read(data[:-3])
    assert points(log.training()) == {1: 3}
    assert "cut short" in log.notes[0].message
    with pytest.raises(CannotJudge, match="checksum"):
        read(data[:-6] + b"\x01" + data[-5:])


def test_the_event_files_of_a_folder_are_one_run(tmp_path, points):
    files = {
        "train/events.out.tfevents.100": events("epoch_loss", {1: 5, 2: 4, 3: 4}),
        "train/events.out.tfevents.200": events("epoch_loss", {3: 3, 4: 2}),
        "validation/events.out.tfevents.100": events("epoch_loss", {4: 2.5}),
    }
    write(tmp_path, files)
    log = read_log(tmp_path)
    assert (points(log.training()), points(log.held_out())) == ({1: 5, 2: 4, 3: 3, 4: 2}, {4: 2.5})


def test_a_folder_gives_its_logs_in_natural_order(tmp_path):
    logs = {"run_10.log": lines([1], 10), "run_2.log.gz": gzip.compress(lines([1], 2).encode())}
    write(tmp_path, logs | {"README.txt": "step 1 loss 9", "config.json": '{"lr": 1}', "model.pt": b"\0"})
    assert [(log.training().values[0], log.notes) for log in read_runs(tmp_path)] == [(2, ()), (10, ())]


def test_a_crashed_run_in_a_folder_is_not_dropped_silently(tmp_path):
    write(tmp_path, {"1.log": lines([1], 3), "2.log": "CUDA error\n"})
    (note,) = read_log(tmp_path).notes
    assert note.blocks
    assert "2.log" in note.message


def test_only_the_last_checkpoint_counts(tmp_path, points):
    states = {step: json.dumps({"log_history": [{"step": step, "loss": 1}]}) for step in (500, 1000)}
    write(tmp_path, {f"checkpoint-{step}/trainer_state.json": state for step, state in states.items()})
    assert points(read_log(tmp_path).training()) == {1000: 1}


def test_limits(read, tmp_path):
    with pytest.raises(CannotJudge, match="unpacks to more"):
        read(gzip.compress((b"x" * 20_000 + b"\n") * 1000))
    with pytest.raises(CannotJudge, match="line is longer"):
        read(b"x" * (17 * source.MIB))
    with (tmp_path / "log").open("wb") as file:
        file.truncate(source.MOST_BYTES + 1)
    with pytest.raises(CannotJudge, match="larger than the limit"):
        read_log(tmp_path / "log")
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(CannotJudge, match="16 levels"):
        read_runs(tmp_path)

"""The files that `generate` reads and writes: none is lost, mistaken or misread."""

import re
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import imageio.v3 as iio
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image

from sparsevid.bench.vjepa import read_pixels
from sparsevid.generation import input_files
from sparsevid.generation.input_files import read_video
from sparsevid.generation.quality import imagenet_pixels
from sparsevid.generation.videos import Clip
from sparsevid.recipes.config_files import read_config
from tests.support.clips import write_clip
from tests.support.flags import QUICK
from tests.support.pipelines import wan_pipeline
from tests.support.sweeps import write_sweep

FROM_IMAGE = ("--model", "wan", *QUICK, "--sparsity", 0.5)


def ffmpeg(*arguments):
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-v", "error", *map(str, arguments)], check=True)


def counting(frames, fps):
    """Each frame's brightness tells its number."""
    Clip(np.arange(frames, dtype=np.uint8).repeat(32 * 64 * 3).reshape(-1, 32, 64, 3) * 4, fps).save(Path("in.mp4"))


@pytest.fixture
def wan_from_image(sparsevid_command):
    wan_pipeline(expand_timesteps=True).save_pretrained("wan")
    for colour, size in (("red", (64, 64)), ("blue", (64, 128))):
        Image.new("RGB", size, colour).save(f"{colour}.png")


@pytest.mark.parametrize("output", [(), ("-o", "out.mp4")])
def test_a_name_that_another_run_takes_while_this_one_encodes(sparsevid_command, monkeypatch, output):
    write = Clip.write

    def overtaken(self, path):
        monkeypatch.setattr(Clip, "write", write)
        sparsevid_command("generate", "blue", *QUICK, *output)
        write(self, path)

    monkeypatch.setattr(Clip, "write", overtaken)
    assert "Wrote out-2.mp4" in sparsevid_command("generate", "red", *QUICK, *output).out
    assert [read_config(f"{name}.mp4.yaml")["prompt"] for name in ("out", "out-2")] == ["blue", "red"]
    assert Path("out.mp4").read_bytes() != Path("out-2.mp4").read_bytes()


def test_the_outputs_folder_is_made(sparsevid_command):
    sparsevid_command("generate", "red", *QUICK, "-o", "new/er/shot.mp4")
    assert sorted(path.name for path in Path("new/er").iterdir()) == ["shot.mp4", "shot.mp4.yaml"]


@pytest.mark.usefixtures("wan_from_image")
@pytest.mark.parametrize("change", ["nothing", "image", "weights", "emptied", "cut short"])
def test_a_batch_keeps_only_what_is_whole_and_of_the_same_files(sparsevid_command, change):
    command, video = ("generate", "a cat", *FROM_IMAGE, "--image", "red.png", "--seeds", "0,1"), Path("out-seed0.mp4")
    sparsevid_command(*command)
    if change == "image":
        Image.new("RGB", (64, 64), "green").save("red.png")
    elif change == "weights":
        pipe = wan_pipeline()
        pipe.transformer.proj_out.bias += 1
        pipe.transformer.save_pretrained("wan/transformer")
    elif change != "nothing":
        video.write_bytes(video.read_bytes()[: 100 * (change == "cut short")])
    expected = {"nothing": "Kept out-seed0.mp4", "emptied": "Wrote out-seed0.mp4"}.get(change, "Wrote out-seed0-2.mp4")
    assert sparsevid_command(*command).out.startswith(expected)


@pytest.mark.usefixtures("wan_from_image")
def test_each_prompt_has_its_own_image_and_a_recipe_that_makes_it_again(sparsevid_command):
    Path("lists").mkdir()
    Path("lists/shots.csv").write_text('Prompt;Image\n"a cat; runs";../red.png\n\na dog;../blue.png\n', "utf-8-sig")
    flags = ("--model", "wan", "--area", 8192, "--frames", 5, "--steps", 1, "--sparsity", 0)
    printed = sparsevid_command("generate", "--prompts", "lists/shots.csv", *flags, "--traceback").out
    assert re.findall(r"frames of (\S+)", printed) == ["96x96", "64x128"]
    sparsevid_command("generate", "--config", "out-002.mp4.yaml")
    assert Path("out.mp4").read_bytes() == Path("out-002.mp4").read_bytes()
    Path("shots.csv").write_text("prompt,image\na cat,red.png\na dog,\n")
    assert "'a dog' has no image" in sparsevid_command("generate", "--prompts", "shots.csv", *flags).err


@pytest.mark.usefixtures("wan_from_image")
def test_a_urls_secrets_are_written_nowhere(sparsevid_command, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = type("Quiet", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}/red.png?token=hunter2#hunter2"
        results = [
            sparsevid_command("generate", "a cat", *FROM_IMAGE, "--image", url),
            sparsevid_command(*write_sweep(model="wan", sparsity=0.8, frames=17, image=url), "--min-psnr", 1),
            sparsevid_command(*write_sweep(model="wan", prompts=[{"prompt": "a", "image": url}]), "-o", "own"),
            sparsevid_command("generate", "a cat", *FROM_IMAGE, "--image", url.replace("red", "no")),
        ]
        server.shutdown()
    Path("sweep.yaml").unlink()
    assert [result.code for result in results] == [0, 0, 0, 1]
    assert read_config("results/best.yaml")["image"] == read_config("out.mp4.yaml")["image"]
    assert read_config("out.mp4.yaml")["image"] == f"http://127.0.0.1:{server.server_port}/red.png"
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert not [result for result in results if "hunter2" in result.out + result.err]


@pytest.mark.usefixtures("sparsevid_command")
@pytest.mark.parametrize(
    ("fps", "numbers"), [(30, range(12)), (15, range(0, 12, 2)), (60, [n // 2 for n in range(24)])]
)
def test_a_video_is_read_at_the_rate_that_is_asked(fps, numbers):
    counting(12, 30)
    assert [round(np.mean(frame) / 4) for frame in read_video("in.mp4", fps)] == list(numbers)


@pytest.mark.parametrize(("flags", "fps", "frames"), [((), 30, 17), (("--fps", 15), 15, 9)])
def test_a_video_that_is_redone_keeps_its_speed(sparsevid_command, flags, fps, frames):
    wan_pipeline().save_pretrained("wan")
    counting(18, 30)
    sparsevid_command(
        "generate", "a cat", "--model", "wan", "--video", "in.mp4", "--width", 64, "--steps", 2, "--sparsity", 0, *flags
    )
    assert (iio.immeta("out.mp4", plugin="FFMPEG")["fps"], len(iio.imread("out.mp4", plugin="FFMPEG"))) == (fps, frames)


def test_only_the_frames_that_are_used_are_decoded(sparsevid_command, monkeypatch):
    wan_pipeline().save_pretrained("wan")
    counting(60, 30)
    decoded, shown = [], input_files.Shown
    monkeypatch.setattr(input_files, "Shown", lambda *parts: decoded.append(parts) or shown(*parts))
    assert sparsevid_command("generate", "a cat", *FROM_IMAGE, "--video", "in.mp4").code == 0
    assert len(decoded) < 10


@pytest.mark.usefixtures("sparsevid_command")
def test_a_video_is_read_as_a_player_shows_it():
    write_clip(Path("flat.mp4"), 2)
    ffmpeg("-display_rotation", -90, "-i", "flat.mp4", "-c", "copy", "turned.mp4")
    ffmpeg("-i", "turned.mp4", "-frames:v", 1, "shown.png")
    shown = np.asarray(Image.open("shown.png"), int)
    assert shown.shape == (320, 256, 3)
    assert np.abs(np.asarray(read_video("turned.mp4", 24)[0]) - shown).mean() < 2
    pixels = read_pixels(Path("turned.mp4"), 1, (320, 256), crop=False)
    assert (pixels - imagenet_pixels(torch.tensor(shown[None]), (320, 256))).abs().mean() < 0.04
    ffmpeg("-i", "flat.mp4", "-vf", "setsar=2", "wide.mp4")
    assert read_video("wide.mp4", 24)[0].size == (640, 256)


@pytest.mark.usefixtures("sparsevid_command")
def test_colours_are_bt709_and_say_so():
    Clip(np.full((2, 64, 64, 3), (40, 180, 60), np.uint8), 8).save(Path("green.mp4"))
    with av.open("green.mp4") as container:
        frame = next(container.decode(video=0))
        assert (frame.colorspace, container.streams.video[0].codec_context.color_primaries) == (1, 1)
        assert frame.to_ndarray()[0, 0] == pytest.approx(
            16 + 219 / 255 * (0.2126 * 40 + 0.7152 * 180 + 0.0722 * 60), abs=1
        )
    assert read_video("green.mp4", 8)[0].getpixel((9, 9)) == pytest.approx((40, 180, 60), abs=3)

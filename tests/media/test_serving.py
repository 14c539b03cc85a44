"""Images through the whole service, with `transformers` as the oracle."""

import base64
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from shoal.proto.inference_pb2 import TokenizeRequest
from shoal.services.engine.layers.vision_encoder import PromptImages
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.gateway.inputs import media_reader
from shoal.services.media.allowance import DecodeBudget
from shoal.services.media.videos import read_video
from shoal.services.recipes.presets import preset
from shoal.services.recipes.profile import save_profile
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.sharp import survivors
from support.images import SIDE, TILE_TOKENS, filmed, noise, save_tiny_vision_model, saved
from support.methods import METHODS, REPAIRED, profile_of
from support.models import ANSWER, load_engine
from support.processes import shoal
from support.services import LocalService, failure_of, openai_client

PHOTO = noise(150, 70)
IMAGE, CLIP = saved(PHOTO), filmed([noise(64, 48, seed) for seed in range(12)])
SHARP = preset("sharp", 4)
RECIPES = {
    "sharp": SHARP,
    "sharp-all": replace(SHARP, repair_share=1),
    "repaired": replace(REPAIRED, repair_share=1),
    "thin": METHODS["thin"],
    "prune": replace(METHODS["prune"], tail=1),
}


def chat(text="What is this?", **media):
    return [{"role": "user", "content": text, "media": [media]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_checkpoint(str(save_tiny_vision_model(tmp_path_factory.mktemp("vision"))))


@pytest.fixture(scope="module")
def site():
    """Its `asked` are the paths so far."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response({"/moved": 302, "/lost": 404}.get(self.path, 200))
            self.send_header("Location", "/image")
            self.end_headers()
            self.wfile.write(bytes(2**24 + 1) if self.path == "/huge" else IMAGE)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.origin = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def service(model, site):
    options = {"short_prompt_tokens": 2000, "chunk_tokens": 50, "media_origins": [site.origin]}
    with LocalService(model, profile_of(model.spec, RECIPES), **options) as running:
        yield running


def oracle_answer(model, tokens, pixels):
    oracle, ids = AutoModelForImageTextToText.from_pretrained(model.folder), torch.tensor([tokens])
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    return oracle.generate(ids, pixel_values=pixels, **options)[0, len(tokens) :].tolist()


@pytest.mark.parametrize("before", ["", "Look: "])
def test_an_image_is_laid_out_and_answered_as_by_transformers(model, service, before):
    processor = SmolVLMImageProcessorPil.from_pretrained(model.folder)
    prepared = processor([[PHOTO]], return_row_col_info=True, return_tensors="pt")
    parts = [{"type": "text", "text": before}] * bool(before)
    parts += [{"type": "image"}, {"type": "text", "text": "What?"}]
    tokenizer = AutoTokenizer.from_pretrained(model.folder)
    turns = [{"role": "user", "content": parts}]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    names = "<fake_token_around_image>", "<image>", "<global-img>"
    shape = prepared["rows"][0][0], prepared["cols"][0][0]
    text = text.replace("<image>", get_image_prompt_string(*shape, TILE_TOKENS, *names))
    tokens = tokenizer.encode(text, add_special_tokens=False)

    messages = chat(f"{before}What?", image=IMAGE, at=len(before))
    assert service.stub.Tokenize(TokenizeRequest(messages=messages)).token_ids == tokens
    reply = service.generate(messages=messages, **ANSWER)
    assert reply.token_ids == oracle_answer(model, tokens, prepared["pixel_values"])
    assert (reply.report.transport, reply.report.visual_tokens) == ("nixl", 7 * TILE_TOKENS)
    assert 0 < reply.report.encoder_s < reply.report.prefill_s


@pytest.mark.parametrize("recipe", ["exact", "sharp-all", "repaired"])
def test_a_video_is_answered_as_by_transformers_and_cached_by_what_it_shows(model, service, recipe):
    tiles = read_video("", CLIP, model.spec.vision, DecodeBudget()).tiles
    pixels = torch.tensor([[*map(list, tiles)]]).view(1, -1, SIDE, SIDE, 3).permute(0, 1, 4, 2, 3)
    tokens = service.stub.Tokenize(TokenizeRequest(messages=chat(video=CLIP))).token_ids
    expected = oracle_answer(model, list(tokens), pixels / 127.5 - 1)
    other = filmed([noise(64, 48, seed) for seed in range(1, 13)])
    options = {"recipe": recipe, "cache_salt": recipe, **ANSWER}
    first, again, unlike = (
        service.generate(messages=chat(video=video), **options) for video in (CLIP, CLIP, other)
    )
    assert first.token_ids == again.token_ids == expected != unlike.token_ids
    assert unlike.report.cached_tokens < 50 < len(tokens) - 50 < again.report.cached_tokens
    service.wait_for_rest()


def test_sharp_keeps_all_text_and_a_quarter_of_the_images(model, service):
    messages = chat("Tell me what happens here. " * 3, video=CLIP)
    tokens = service.stub.Tokenize(TokenizeRequest(messages=messages)).token_ids
    options = {"recipe": "sharp", "repetition_penalty": 1.2, "max_tokens": 300, "ignore_eos": True}
    cold, hit = (service.generate(messages=messages, **options) for _ in range(2))
    dropped = [token for span in cold.report.dropped for token in tokens[span.start : span.end]]
    assert dropped == [model.spec.vision.placeholder] * (12 * TILE_TOKENS * 3 // 4)
    assert (hit.token_ids, hit.report.dropped) == (cold.token_ids, cold.report.dropped)


@pytest.mark.parametrize("choose", ["sharp", "spread"])
def test_nothing_is_spent_on_frames_that_repeat_another(model, choose):
    _, decoder = load_engine(model)
    starts, shown = range(10, 170, 20), torch.randn(2, TILE_TOKENS, 64)
    tokens, seams = [5] * 200, torch.randn(200, 64)
    for start in starts:
        tokens[start : start + TILE_TOKENS] = [2**20] * TILE_TOKENS
        seams[start : start + TILE_TOKENS] = shown[int(start == starts[-1])]
    recipe = replace(SHARP, choose=choose)
    prompt = Prompt(
        tokens, [], recipe, seams=seams, images=PromptImages(dict.fromkeys(starts, b""))
    )
    kept = [run[0] for run in survivors(decoder.model, prompt, range(4, 192))]
    visual = sorted(seams[row].tolist() for row in kept if tokens[row] != 5)
    assert visual == sorted(shown.flatten(0, 1).tolist())


def test_openai_parts_and_the_command_line_give_the_same_answer(service, site, tmp_path):
    expected = service.generate(messages=chat(image=IMAGE), max_tokens=8).text
    for url in (f"data:image/png;base64,{base64.encodebytes(IMAGE).decode()}", f"{site.origin}/a"):
        parts = [{"type": "image_url", "image_url": {"url": url}}]
        messages = [
            {"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}
        ]
        reply = openai_client(service).chat.completions.create(
            model="", messages=messages, max_tokens=8, temperature=0
        )
        assert reply.choices[0].message.content == expected
    (tmp_path / "a.png").write_bytes(IMAGE)
    flags = f"--image={tmp_path}/a.png", f"--grpc-port={service.grpc_port}", "--max-tokens=8"
    assert shoal("generate", *flags, "What is this?").stdout == f"{expected}\n"


def test_only_listed_origins_are_asked(service, site):
    site.asked.clear()
    for url, cause in (
        (site.origin.replace("127.0.0.1", "localhost"), "not among this service's media_origins"),
        (site.origin.replace("//", "//someone@"), "not among"),
        ("file:///missing.png", "not among"),
        (f"{site.origin}/moved", "status 302"),
        (f"{site.origin}/lost", "status 404"),
        (f"{site.origin}/huge", "may fetch 16,777,216 bytes"),
        ("data:image/png;base64,@@", "base64 is damaged"),
    ):
        code, details = failure_of(service.generate, messages=chat(image_url=url))
        assert (code, cause in details) == ("INVALID_ARGUMENT", True), details
    assert site.asked == ["/moved", "/lost", "/huge"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": chat(image=b"junk")}, "messages.0.media.0: not an image"),
        ({"messages": chat(video=b"")}, "messages.0.media.0: it is empty"),
        ({"messages": chat(image=IMAGE, at=99)}, "messages.0.media: their places"),
        ({"messages": [chat(image=IMAGE)[0] | {"role": "system"}]}, "only a user's message"),
        ({"messages": chat(image=IMAGE) * 11}, "77 tiles and frames so far; the limit is 72"),
        ({"messages": chat(video=CLIP) * 2, "n": 13}, "n: 312 tiles over the answers"),
        ({"messages": chat(image=IMAGE), "recipe": "thin"}, "cannot read images"),
        ({"messages": chat(image=IMAGE), "prompt_logprobs": 0}, "cannot be scored"),
    ],
)
def test_a_bad_request_is_refused_with_the_cause(service, fields, cause):
    code, details = failure_of(service.generate, **fields)
    assert (code, cause in details) == ("INVALID_ARGUMENT", True), details


def test_pruning_keeps_a_question_that_follows_an_image(service):
    messages = chat("Look:" + " What is in this image?" * 8, image=IMAGE, at=5)
    reply = service.generate(messages=messages, recipe="prune", **ANSWER)
    assert 0 < reply.report.dropped[-1].end <= reply.usage.prompt_tokens - 48


def test_a_batch_may_have_more_tiles_than_one_prompt(service):
    batch = [{"messages": chat(image=IMAGE) * 6}] * 2
    assert len(service.generate(batch=batch, max_tokens=1).answers) == 2


def test_a_placeholder_in_a_message_stays_text(service):
    reply = service.generate(messages=chat("<image> and <image>", image=IMAGE), **ANSWER)
    assert reply.report.visual_tokens == 7 * TILE_TOKENS


def test_a_service_that_cannot_show_images_says_why(model, tiny, site):
    with LocalService(tiny, prefill=0) as service:
        assert "text alone" in failure_of(service.generate, messages=chat(image=IMAGE))[1]
    with LocalService(model, prefill=0) as service:
        assert service.generate(messages=[{"role": "user", "content": "Hi"}], **ANSWER).token_ids
        assert (
            "fetches no URLs"
            in failure_of(service.generate, messages=chat(image_url=site.origin))[1]
        )
        assert failure_of(service.generate, messages=chat(image=IMAGE)) == (
            "UNAVAILABLE",
            "images need a prefill worker, and none is available",
        )


def test_eval_asks_about_generated_clips(model, tmp_path):
    flags = "--tasks=video", "--recipes=sharp,sharp-spread", "--questions=20", "--tokens=512"
    profile = profile_of(model.spec, {name: preset(name, 4) for name in ("sharp", "sharp-spread")})
    save_profile(profile, tmp_path, model)
    done = shoal("eval", model.name, *flags, f"--profile={tmp_path}", f"--json={tmp_path}/e.json")
    assert "Speed-up leaves out the vision encoder" in done.stdout, done.stderr
    for summary in json.loads((tmp_path / "e.json").read_text())["summaries"]:
        assert summary["tasks"]["video"]["questions"] == 8
        assert summary["tasks"]["video"]["kl"]["value"] > 0.01


def test_decoding_a_file_has_a_budget(service, monkeypatch):
    monkeypatch.setattr(media_reader, "_MEMORY_BYTES", 2**26)
    large = saved(Image.new("1", (7000, 7000)))
    code, details = failure_of(service.generate, messages=chat(image=large))
    assert code == "INVALID_ARGUMENT"
    assert details.startswith("messages.0.media.0: decoding it takes more than its budget")

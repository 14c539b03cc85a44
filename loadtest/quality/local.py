"""Runs an evaluation with the model in this process."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import torch

from shoal.loadtest.quality.results import DocumentRecord, Evaluation
from shoal.loadtest.quality.runs import EvaluationRun
from shoal.services.engine.hardware.cpu import processor_name
from shoal.services.engine.hardware.device import Device, open_device
from shoal.services.engine.hardware.memory import require_memory
from shoal.services.engine.layers.vision_encoder import VisionEncoder
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.evaluation.attribution import Attribution, attribute
from shoal.services.evaluation.evaluator import Evaluator
from shoal.services.evaluation.local_engine import LocalEngine, bytes_needed, load_decoder
from shoal.services.evaluation.questions import Document
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.loading import is_simulated, load_prefiller
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT, Recipe

_WARM_UP_TOKENS = 512
_ATTRIBUTED = 4  # documents


def evaluate_here(
    run: EvaluationRun,
    checkpoint: Checkpoint,
    profile: Profile,
    device: Device,
    *,
    attributes: bool,
    has_floor: bool,
) -> Evaluation:
    """Compares the profile's recipes with `exact`. The kernels take over torch's threads."""
    recipes = {name: recipe for name, recipe in profile.recipes.items() if name != "exact"}
    threads, documents = torch.get_num_threads(), run.documents
    needed = _bytes_needed(checkpoint, profile, device, documents)
    require_memory("evaluation", needed, device.place.type, "compare fewer --recipes")
    floor_engine, floor_notes = None, list[str]()
    if has_floor:
        floor_engine, floor_notes = _floor_engine(checkpoint, device, threads, documents, needed)
    engine = _load_engine(
        checkpoint, profile, device, threads, documents
    )  # last, so it sets the threads
    evaluator = Evaluator(engine, run.tokenizer, checkpoint.end_tokens)
    vocabulary = checkpoint.spec.vocabulary
    opening = [token % vocabulary for token in documents[0].prompts[0][:_WARM_UP_TOKENS]]
    for recipe in (EXACT, *recipes.values()):
        engine.read([opening], recipe).continue_with(opening)
    records, notes = run.answer_all(
        len(recipes) + (floor_engine is not None),
        lambda document, advance: evaluator.examine(document, recipes, advance, floor_engine),
    )
    notes += floor_notes
    attribution = {}
    if attributes and run.stopped_by is None:
        try:
            attribution = _attribute(run, engine, evaluator, recipes)
            notes += [
                f"{name} has no attribution: it drops tokens, or loses nothing."
                for name in recipes
                if name not in attribution
            ]
        except KeyboardInterrupt as interrupt:
            run.stopped_by = interrupt
    notes += _notes_on_speed(recipes, device, records)
    hardware = f"{processor_name()}, {threads} thread{'s' * (threads > 1)}"
    hardware = torch.cuda.get_device_name() if device.place.type == "cuda" else hardware
    evaluation = run.evaluation(f"{hardware}, {device.dtype_name}", records, notes)
    return replace(evaluation, recipes=recipes, attribution=attribution)


def _floor_engine(
    checkpoint: Checkpoint,
    device: Device,
    threads: int,
    documents: Sequence[Document],
    other_bytes: int,
) -> tuple[LocalEngine | None, list[str]]:
    """Loads the model in the other number type, if it fits beside `other_bytes`, with a note."""
    is_float32 = device.dtype == torch.float32
    other = open_device(device.place.type, "bfloat16" if is_float32 else "float32")
    profile = Profile({"exact": EXACT})
    needed = other_bytes + _bytes_needed(checkpoint, profile, other, documents)
    try:
        user = f"the model in {other.dtype_name} as well"
        require_memory(user, needed, device.place.type, "the floor of rounding is left out.")
    except ShoalError as error:
        return None, [f"There is {error}"]
    half = (other if is_float32 else device).dtype_name
    note = f"The floor is what rounding alone does: exact in {half}, against exact in float32."
    return _load_engine(checkpoint, profile, other, threads, documents), [note]


def _longest(documents: Sequence[Document]) -> int:
    questions = (question for document in documents for question in document.questions)
    return max(len(question.prompt) + question.answer_tokens for question in questions)


def _bytes_needed(
    checkpoint: Checkpoint, profile: Profile, device: Device, documents: Sequence[Document]
) -> int:
    tokens = _longest(documents)
    return bytes_needed(checkpoint.spec, device, profile.recipes.values(), tokens, tokens)


def _load_engine(
    checkpoint: Checkpoint,
    profile: Profile,
    device: Device,
    threads: int,
    documents: Sequence[Document],
) -> LocalEngine:
    device.kernels.use_threads(threads, 0)
    recipes = profile.recipes.values()
    loader, decoder = load_decoder(checkpoint, device, _longest(documents))
    encoder = None
    if any(document.questions[0].task == "video" for document in documents):
        encoder = VisionEncoder(checkpoint.folder, device, threads)
    model = decoder.model
    prefiller = load_prefiller(loader, model.cache, recipes, profile.maps, {"full": model}, encoder)
    return LocalEngine(prefiller, decoder)


def _attribute(
    run: EvaluationRun, engine: LocalEngine, evaluator: Evaluator, recipes: Mapping[str, Recipe]
) -> dict[str, Attribution]:
    """Finds the layers whose filled keys and values cause each recipe's loss."""
    firsts = (document.questions[0] for document in run.documents)
    questions = sorted(firsts, key=lambda q: q.task not in ("own", "prose"))[:_ATTRIBUTED]
    with run.stage("Attributing the loss", len(questions)) as advance:
        return attribute(engine, evaluator, questions, recipes, advance)


def _notes_on_speed(
    recipes: Mapping[str, Recipe], device: Device, records: Sequence[DocumentRecord]
) -> Iterator[str]:
    for name, recipe in recipes.items():
        if is_simulated(recipe.precision, device.kernels):
            yield f"{name}: {recipe.precision} is simulated here, so its speed says nothing."
    if clips := [record for record in records if record.encoder_s]:
        encoder_s = fmean(record.encoder_s for record in clips)
        exact_s = fmean(record.first_token_s["exact"] for record in clips)
        yield (
            f"Speed-up leaves out the vision encoder. For a clip that took {encoder_s:.2f} s, "
            f"and the language model {exact_s:.2f} s under exact."
        )

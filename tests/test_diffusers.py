"""The fused schedulers against diffusers' own, alone and in its LLaDA2 pipeline."""

import inspect
import math

import diffusers
import pytest
import torch
import transformers
from diffusers import BlockRefinementScheduler, EntropyBoundScheduler

from dllm_fast.integrations.diffusers import fuse
from tests.ops.oracle import noise

MASK = 63
KINDS = pytest.mark.parametrize("kind", [BlockRefinementScheduler, EntropyBoundScheduler])


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        dict(mask_token_id=MASK),
        dict(mask_token_id=MASK, threshold=0.6, editing_threshold=0.5, return_dict=False),
        dict(mask_token_id=MASK, top_p=0.5, top_k=1, sampling_method="multinomial"),
        dict(mask_token_id=MASK, temperature=2.0, sampling_method="greedy"),
        dict(mask_token_id=None),  # what is not committed gets random tokens from the generator
    ],
    ids=str,
)
def test_greedy_steps_give_the_same_outputs(dtype, settings):
    original = BlockRefinementScheduler(block_length=8)
    original.set_timesteps(4)
    schedulers, generators = (fuse(original), original), (seeded(), seeded())
    block = torch.full((3, 8), MASK)
    for step in range(4):
        logits = (4 * noise(step, 3, 10, 64)).to(dtype)[:, 2:]
        ours, theirs = (
            scheduler.step(logits, step, block, generator=generator, **settings)
            for scheduler, generator in zip(schedulers, generators, strict=True)
        )
        assert_same(ours, theirs)
        block = theirs[0]
    assert (block != MASK).sum() > 20


def distribution(scheduler, row, **settings):
    """How often each token is drawn from one row of logits, and the probability reported for it."""
    logits, block = row.expand(8, 1000, -1), torch.full((8, 1000), MASK)
    scheduler.set_timesteps(4)
    output = scheduler.step(logits, 1, block, generator=seeded(), **settings)
    tokens = output.sampled_tokens.flatten()
    reported = torch.zeros(len(row)).index_put((tokens,), output.sampled_probs.flatten())
    return tokens.bincount(minlength=len(row)), reported


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (BlockRefinementScheduler, dict(temperature=1.5, top_p=1.5, top_k=0)),
        (BlockRefinementScheduler, dict(temperature=0.7, top_p=0.8)),
        (BlockRefinementScheduler, dict(temperature=1.0, top_k=3)),
        (BlockRefinementScheduler, dict(temperature=1.0, top_k=3, top_p=0.7)),  # top-k goes first
        (EntropyBoundScheduler, {}),
    ],
)
def test_sampled_steps_have_the_same_distribution(kind, settings):
    row = torch.tensor([2.0, 8, 2.5, 4, 6, 3]).log()
    counts, reported = distribution(fuse(kind()), row, **settings)
    probabilities = distribution(kind(), row, **settings)[1]
    torch.testing.assert_close(reported, probabilities, rtol=1e-5, atol=0)
    expected = counts.sum() * probabilities
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


def test_bfloat16_logits_get_the_distribution_that_diffusers_gives_them_in_float32():
    """Divided by the temperature in bfloat16, these would round to multiples of 1/8."""
    row, settings = torch.tensor([20, 20.125, 19.5, 18]).bfloat16(), dict(temperature=0.7)
    ours = distribution(fuse(BlockRefinementScheduler()), row, **settings)[1]
    theirs = distribution(BlockRefinementScheduler(), row.float(), **settings)[1]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


@pytest.mark.parametrize("bound", [None, 1.5])
def test_the_entropy_bound_accepts_the_same_positions(bound):
    original = EntropyBoundScheduler(entropy_bound=0.3, num_inference_steps=4)
    block = torch.zeros(3, 16, dtype=torch.int64)
    for step in original.timesteps:
        arguments = 4 * noise(int(step), 3, 16, 5000), step, block
        ours, theirs = (x.step(*arguments, entropy_bound=bound) for x in (fuse(original), original))
        accepted = theirs.accepted_index
        assert 3 < accepted.sum() < 45
        assert ours.accepted_index.equal(accepted)
        assert ours.pred_logits.equal(theirs.pred_logits)
        assert ours.prev_sample[accepted].equal(ours.sampled_tokens[accepted])
        assert (ours.prev_sample == ours.sampled_tokens)[~accepted].float().mean() < 0.2


@KINDS
def test_sampled_steps_repeat_under_the_same_generator(kind):
    settings = dict(temperature=1.0) if kind is BlockRefinementScheduler else {}

    def two_steps(seed):
        scheduler, generator = fuse(kind()), seeded(seed)
        arguments = noise(0, 2, 8, 64), 0, torch.full((2, 8), MASK)
        return [
            scheduler.step(*arguments, generator=generator, return_dict=False, **settings)
            for _ in range(2)
        ]

    first, second = two_steps(1)
    assert_same(two_steps(1), [first, second])
    tokens = [output[-3].tolist() for output in (first, second, two_steps(2)[0])]
    assert tokens[0] != tokens[1] != tokens[2] != tokens[0]


@KINDS
def test_logits_with_no_softmax_are_not_sampled(kind):
    settings = dict(temperature=1.0) if kind is BlockRefinementScheduler else {}
    with pytest.raises(ValueError, match="logits hold a NaN"):
        fuse(kind()).step(torch.full((1, 2, 9), math.nan), 0, torch.zeros(1, 2).long(), **settings)


@KINDS
def test_the_copy_has_the_originals_state_and_leaves_the_original_alone(kind):
    original = kind(num_inference_steps=9)
    original.set_timesteps(5)
    fused = fuse(fuse(original))
    assert (fused.config, fused.num_inference_steps) == (original.config, 5)
    # DiffusionGemma's pipeline passes only the arguments that it finds in the signature.
    assert list(inspect.signature(fused.step).parameters) == list(
        inspect.signature(original.step).parameters
    )
    fused.set_timesteps(3)
    assert vars(original).keys() == vars(kind()).keys()
    assert len(original.timesteps) == 5


def test_an_unknown_scheduler_is_refused():
    class Custom(BlockRefinementScheduler):
        pass

    for scheduler in (diffusers.DiscreteDDIMScheduler(), Custom()):
        with pytest.raises(ValueError, match=f"fuse takes .* got {type(scheduler).__name__}"):
            fuse(scheduler)


def test_a_release_of_diffusers_that_changes_what_we_replace_is_refused(monkeypatch):
    monkeypatch.delattr(BlockRefinementScheduler, "_sample_from_logits")
    monkeypatch.setattr(EntropyBoundScheduler, "step", lambda self, model_output, top_k: None)
    for kind in (BlockRefinementScheduler, EntropyBoundScheduler):
        with pytest.raises(ValueError, match=f"doesn't know the {kind.__name__} of diffusers"):
            fuse(kind())


@pytest.fixture
def pipeline():
    """A masked LM with random weights, which are large so that some tokens pass the threshold."""
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    config = transformers.BertConfig(vocab_size=MASK, initializer_range=1.0, **sizes)
    model = transformers.BertForMaskedLM(config).eval()
    pipeline = diffusers.LLaDA2Pipeline(model, BlockRefinementScheduler(block_length=8))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline, **settings):
    prompts = torch.tensor([[1, 2, 3], [4, 5, 6]])
    return pipeline(
        input_ids=prompts,
        gen_length=21,
        num_inference_steps=4,
        mask_token_id=0,
        output_type="seq",
        **settings,
    ).sequences.tolist()


def test_the_llada2_pipeline_gives_the_same_tokens_with_no_softmax_of_its_own(
    pipeline, monkeypatch
):
    wanted = generate(pipeline)
    assert len({token for row in wanted for token in row}) > 5
    pipeline.scheduler = fuse(pipeline.scheduler)
    monkeypatch.setattr(torch, "softmax", lambda *_, **__: pytest.fail("diffusers' softmax ran"))
    assert generate(pipeline) == wanted
    drawn = [generate(pipeline, temperature=3.0, top_p=0.9, generator=seeded(i)) for i in (0, 0, 1)]
    assert drawn[0] == drawn[1] != drawn[2] != wanted


def test_a_fused_pipeline_is_saved_as_one_that_needs_only_diffusers(pipeline, tmp_path):
    pipeline.scheduler = fuse(pipeline.scheduler)
    pipeline.save_pretrained(tmp_path)
    loaded = diffusers.LLaDA2Pipeline.from_pretrained(tmp_path)
    assert "dllm_fast" not in (tmp_path / "model_index.json").read_text()
    assert generate(loaded) == generate(pipeline)

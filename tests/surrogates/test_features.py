import numpy as np
import pytest

from dspy_hbbops import InputError
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from dspy_hbbops.surrogates.encoders import Encoder
from dspy_hbbops.surrogates.features import principal_components, random_projection, separate, whole


def count_letters(texts):
    return [[text.count(letter) for letter in "abcdefghijklmnop"] for text in texts]


@pytest.mark.slow
@pytest.mark.model
def test_features_distinguish_texts_beyond_encoder_length_limit():
    filler = "The committee met again to discuss the budget for the coming year. " * 30
    endings = ["Translate the word cat into French.", "Integrate x squared from zero to one."]
    encoder = Encoder()
    truncated_vectors = encoder.encode_batch([filler + ending for ending in endings])
    np.testing.assert_allclose(*truncated_vectors, atol=1e-5)

    demo_sets = [[{"input": filler}, {"input": ending}] for ending in endings]
    space = SearchSpace([PredictorChoices.from_values("prompt", ["Answer."], [*demo_sets, demo_sets[0][::-1]])])
    candidates = [Candidate((0, demo_set_index)) for demo_set_index in range(3)]
    for feature_map in (separate, whole):
        rows = feature_map(space, encoder, np.random.default_rng(0)).rows(candidates)
        assert np.abs(rows[1:] - rows[0]).mean(axis=1).min() > 0.05
    first_vector, second_vector = encoder.embed_sequences(space.predictors[0].demo_texts[:2])
    assert np.linalg.norm(first_vector - second_vector) > 0.5


def test_encoder_embeds_each_text_once():
    encoded_texts = []

    def record_texts(texts):
        encoded_texts.extend(texts)
        return count_letters(texts)

    encoder = Encoder(record_texts)
    encoder.embed_sequences([["ab", "cd"], ["cd", "ab"], []])
    encoder.embed_texts(["ab", "ef"])
    assert encoded_texts[-4:] == ["ab", "cd", "", "ef"]


@pytest.mark.parametrize(
    "spec", [3, lambda texts: [1.0, 2.0], lambda texts: [[1.0]], lambda texts: [[np.nan] for _ in texts]]
)
def test_encoder_rejects_invalid_spec_on_construction(spec):
    with pytest.raises(InputError, match="encoder must"):
        Encoder(spec)


@pytest.mark.parametrize(
    ("feature_map", "expected_width", "expected_blocks"),
    [(separate, 64, 4), (whole, 16, 1), (principal_components, 10, 1), (random_projection, 10, 1)],
)
def test_feature_map_gives_candidates_distinct_points_in_unit_cube(feature_map, expected_width, expected_blocks):
    space = SearchSpace(
        [
            PredictorChoices.from_values("first", ["a", "bb", "cab"], [[], [{"q": "dig"}]]),
            PredictorChoices.from_values("second", ["mop", "neck"], [[{"q": "hill"}], [{"q": "jiff"}]]),
        ]
    )
    rng = np.random.default_rng(0)
    features = feature_map(space, Encoder(count_letters), rng)
    rows = features.rows(space.sample(space.size, rng))
    assert np.unique(rows.round(6), axis=0).shape == (24, expected_width)
    assert features.blocks == expected_blocks
    assert (rows.min(), rows.max()) == pytest.approx((0, 1))

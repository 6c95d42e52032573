import gzip
import json
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.spatial.distance import pdist
from tokenizers import Tokenizer, models, pre_tokenizers

import backthrough as bt
from backthrough.tasks.shared.words import pretrained, vector_files
from backthrough.tasks.shared.words.pretrained import Pretrained
from backthrough.tasks.shared.words.splitting import split
from backthrough.tasks.shared.words.vector_files import read_vector_file

WORDS = ["Der", "übt", "der", "7"]
VECTORS = np.array([[1, 0.5, -2], [2.5, 0, 1e-3], [9, 9, 9], [2.15625, 1, 0]], np.float32)
GLOVE = "".join(
    f"{word} {' '.join(map(str, row))}\n" for word, row in zip(WORDS, VECTORS, strict=True)
).encode()
RECORDS = [f"{word} ".encode() + row.tobytes() for word, row in zip(WORDS, VECTORS, strict=True)]
FILES = {
    "glove.txt": GLOVE,
    "windows.txt": b"\xef\xbb\xbf" + GLOVE.replace(b"\n", b"\r\n") + b"\r\n",
    "tabs.tsv": GLOVE.replace(b" ", b"\t"),
    "fasttext.vec": b"4 3\n" + GLOVE.replace(b"\n", b" \n"),
    "fasttext.vec.gz": gzip.compress(b"4 3\n" + GLOVE, mtime=0),
    "word2vec.bin": b"4 3\n" + b"\n".join(RECORDS) + b"\n",
    "gensim.bin": b"4 3\n" + b"".join(RECORDS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_vectors(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    words, vectors = read_vector_file(tmp_path / name, ())
    assert words == ["der", "übt", "7"]
    np.testing.assert_array_equal(vectors, VECTORS[[0, 1, 3]])


def test_of_a_long_file_the_first_words_and_those_of_the_texts_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(vector_files, "COMMONEST", 1)
    with zipfile.ZipFile(tmp_path / "glove.zip", "w") as archive:
        archive.writestr("glove.txt", GLOVE)
    assert read_vector_file(tmp_path / "glove.zip", {"7"})[0] == ["der", "7"]


def test_the_words_of_the_texts_move_no_other_vector(tmp_path, monkeypatch):
    for module in (pretrained, vector_files):
        monkeypatch.setattr(module, "COMMONEST", 10)
    rows = zip("aAbcdefghijklm", np.random.default_rng(0).normal(size=(14, 4)), strict=True)
    (tmp_path / "glove.txt").write_text("".join(f"{word} {' '.join(map(str, row))}\n" for word, row in rows))
    few, more = (Pretrained.read(str(tmp_path / "glove.txt"), words, 2) for words in ("k", "klm"))
    assert more.tokens == [*few.tokens, "l", "m"]
    np.testing.assert_array_equal(few.vectors, more.vectors[:-2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not start like"),
        (b"text,label\nhello,1\n", "does not start like"),
        (GLOVE[:-9], "Word 4 .* is not followed by 3 numbers"),
        (GLOVE.replace(b"2.5", b"nan"), "'übt', is not followed"),
        (b"5 3\n" + GLOVE, "announces 5 words and holds 4"),
        (b"4 3\n", "announces 4 words and holds 0"),
        (FILES["gensim.bin"][:-3], "cut off"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", r"Give the \.vec file"),
    ],
    ids=range(8),
)
def test_a_damaged_file_is_refused(tmp_path, content, message):
    (tmp_path / "vectors").write_bytes(content)
    with pytest.raises(bt.InputError, match=message):
        read_vector_file(tmp_path / "vectors", ())


@pytest.mark.parametrize(
    ("name", "shape", "first"),
    [
        ("test_glove.txt", (76, 50), 0.418),
        ("lee_fasttext.vec", (1664, 10), -0.65992),
        ("euclidean_vectors.bin", (2747, 10), 0.42145),
    ],
)
def test_files_that_other_programs_wrote(data, name, shape, first):
    words, vectors = read_vector_file(data / "text/vectors" / name, ())
    assert (words[0], vectors.shape, vectors[0, 0]) == ("the", shape, pytest.approx(first, abs=1e-5))


@pytest.fixture
def model(tmp_path):
    """A model's folder. Its vectors lie in a plane, and "bangt" means what "fürchtet" does."""
    pieces = ["[UNK]", "hof", "##ft", "übt", "fürchtet", "bangt"]
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (tmp_path / "model").mkdir()
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    plane = np.array([[0, 0], [1, 0], [1, 0], [0, 1], [-1, -1], [-1, -1]])
    vectors = (plane @ np.random.default_rng(0).standard_normal((2, 12)) + 5).astype(np.float32)
    save_file({"bert.embeddings.word_embeddings.weight": vectors}, tmp_path / "model/model.safetensors")
    return tmp_path / "model", vectors


def test_narrowing_the_vectors_keeps_their_distances(model):
    folder, vectors = model
    before, after = pdist(vectors), pdist(Pretrained.read(str(folder), [], 2).vectors)
    assert after / after.max() == pytest.approx(before / before.max(), abs=2e-3)


def test_a_word_that_training_never_saw_is_coded_by_its_vector(model, stories, quick, tmp_path):
    folder, _ = model
    run = bt.compare_text(stories, **quick, vectors=folder, out=tmp_path / "run")
    (folder / "tokenizer.json").unlink()  # the run holds all that it needs
    coded = bt.load(run.path).predict(
        stories[:2].assign(story=["der mann bangt", "der mann hofft"]), model="gru"
    )
    assert coded[["hope", "work", "fear"]].to_numpy().tolist() == [[0, 0, 1], [1, 0, 0]]
    with pytest.raises(bt.InputError, match=r"has no tokenizer\.json"):
        Pretrained.read(str(folder), [], None)


def test_a_tokenizer_adds_pads_and_cuts_nothing(model):
    stored = json.loads((model[0] / "tokenizer.json").read_text(encoding="utf-8"))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    stored["added_tokens"] = [{"id": 6, "content": "[SEP]", "special": True, **flags}]
    stored["post_processor"] = {"type": "BertProcessing", "sep": ["[SEP]", 6], "cls": ["[SEP]", 6]}
    stored["truncation"] = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    stored["padding"] = {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None}
    stored["padding"] |= {"pad_id": 6, "pad_type_id": 0, "pad_token": "[SEP]"}
    found = list(split(["hofft [SEP] übt bangt", "übt", ""], json.dumps(stored)))
    assert found == [["hof", "##ft", "[UNK]", "übt", "bangt"], ["übt"], []]


def test_a_cached_model_in_shards_loads_offline(model, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder, _ = model
    expected = Pretrained.read(str(folder), [], None)
    name, cached, commit = (
        "google-bert/bert-base-uncased",
        tmp_path / "models--google-bert--bert-base-uncased",
        "0" * 40,
    )
    (cached / "refs").mkdir(parents=True)
    (cached / "refs/main").write_text(commit)
    (cached / "snapshots").mkdir()
    snapshot = folder.rename(cached / "snapshots" / commit)
    (snapshot / "model.safetensors").rename(snapshot / "first.safetensors")
    with pytest.raises(
        bt.InputError, match=r"cannot be reached and its model\.safetensors is not in the cache"
    ):
        Pretrained.read(name, [], None)
    shards = {
        "bert.embeddings.word_embeddings.weight": "first.safetensors",
        "head": "never-fetched.safetensors",
    }
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert np.array_equal(Pretrained.read(name, [], None).vectors, expected.vectors)


def test_a_mistyped_file_is_not_sought_on_the_hub():
    with pytest.raises(bt.InputError, match="There is no file or folder"):
        Pretrained.read("vectors/glove.txt", [], None)


def test_a_model_from_the_hub():
    hub, name = pytest.importorskip("huggingface_hub"), "sentence-transformers/all-MiniLM-L6-v2"
    try:
        for file in ("tokenizer.json", "model.safetensors"):
            hub.hf_hub_download(name, file)
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    pretrained = Pretrained.read(name, [], None)
    assert pretrained.vectors.shape == (30522, 128)
    happy, glad, table = (
        pretrained.vectors[pretrained.tokens.index(word)] for word in ("happy", "glad", "table")
    )
    assert np.corrcoef(happy, glad)[0, 1] > np.corrcoef(happy, table)[0, 1] + 0.3


def test_frozen_vectors_stay_as_they_are(model, stories, quick, tmp_path):
    run = bt.compare_text(stories, **quick, vectors=model[0], freeze_vectors=True, out=tmp_path / "run")
    assert not run.network().embedding.weight.any()  # These are the offsets from the vectors.
    assert run.scores.loc["gru", "auroc"] > 0.9

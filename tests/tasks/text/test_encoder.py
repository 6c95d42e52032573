import json
import shutil
import sqlite3
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import backthrough as bt
from backthrough.cli import main
from backthrough.runs.files import read_document, write_document
from backthrough.settings.text import TextSettings
from backthrough.tasks.shared.optimisers import at_paces
from backthrough.tasks.text.encoder import Encoder, States
from backthrough.tasks.text.encoder import cache as caching
from backthrough.tasks.text.encoder import states as serving
from backthrough.tasks.text.encoder.cache import Cache
from backthrough.tasks.text.encoder.transformer import Transformer
from backthrough.tasks.text.network import PACES
from backthrough.tasks.text.task import TextTask

transformers = pytest.importorskip("transformers")

TEXTS = ["der mann hofft", "", "übt", "die prüfung und der tisch"]


def save_model(folder, words, seed=0):
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    sizes = {"hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(seed)
    model = transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=22, **sizes)
    )
    model.bert.embeddings.word_embeddings.weight.data *= 20
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.bert.eval(), tokenizer


@pytest.fixture(scope="module")
def words(stories):
    return sorted({word for story in stories["story"] for word in story.split()})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache that knows no encoder, as on another machine. The compiled kernels stay where they are."""
    for module in ("tasks.shared.named_model", "tasks.text.encoder.cache", "cli.commands"):
        monkeypatch.setattr(f"backthrough.{module}.cache_folder", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def encoded(monkeypatch):
    """The number of texts in each call of the encoder."""
    calls, encode = [], Transformer.encode

    def counting(self, ids, *rest):
        calls.append(len(ids))
        return encode(self, ids, *rest)

    monkeypatch.setattr(Transformer, "encode", counting)
    return calls


@pytest.fixture(scope="module")
def trained(stories, quick, words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    save_model(folder / "model", words)
    options = quick | {"embedding": 24}  # In so few updates, a narrowing could not learn what to keep.
    return folder / "model", bt.compare_text(stories, **options, encoder=folder / "model", out=folder / "run")


def open_states(folder, texts):
    encoder = Encoder.named(str(folder))
    return States.of(encoder, encoder.load().tokenise(texts, 400)[0])


def test_the_states_are_those_of_the_model_on_each_text_alone(words, tmp_path, cache):
    model, tokenizer = save_model(tmp_path / "model", words)
    states = open_states(tmp_path / "model", [*TEXTS, "der " * 100])
    padded, lengths = states.padded(np.arange(5), 400)
    assert lengths.tolist() == [5, 0, 3, 7, 20] and not padded[1].any()
    for row in (0, 2, 3):
        with torch.no_grad():
            layers = model(
                torch.tensor([tokenizer.encode(TEXTS[row]).ids]), output_hidden_states=True
            ).hidden_states
        expected = torch.nn.functional.layer_norm(torch.stack(layers[::2], 2)[0], (24,))
        np.testing.assert_allclose(padded[row, : lengths[row]], expected, atol=3e-3)
        mean = layers[-1][0].mean(0)
        np.testing.assert_allclose(states.means()[row], mean / mean.norm(), atol=1e-3)


def test_older_spellings_in_a_config_build_the_network_that_transformers_builds(words, tmp_path, cache):
    _, tokenizer = save_model(tmp_path, words)
    config = {
        "vocab_size": len(words) + 4,
        "hidden_size": 16,
        "intermediate_size": 16,
        "initializer_range": 0.5,
    }
    config |= {"num_hidden_layers": 4, "num_attention_heads": 2, "local_attention": 4, "pad_token_id": 0}
    config |= {"cls_token_id": 2, "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3}
    transformers.ModernBertModel(transformers.ModernBertConfig(**config)).save_pretrained(tmp_path)

    def theirs(**older):
        (tmp_path / "config.json").write_text(json.dumps(config | older | {"model_type": "modernbert"}))
        model = transformers.AutoModel.from_pretrained(tmp_path)
        mean = model(torch.tensor([tokenizer.encode(TEXTS[3]).ids])).last_hidden_state[0].mean(0).detach()
        return (mean / mean.norm()).numpy()

    without, right = theirs(), theirs(global_rope_theta=10.0, local_rope_theta=10.0)
    assert np.abs(without - right).max() > 0.02
    states = open_states(tmp_path, TEXTS[3:])
    np.testing.assert_allclose(states.means()[0], right, atol=1e-3)
    # A stored run goes on reading the network that it was trained on, and the cache keeps the two apart.
    stored = States.of(replace(states.encoder, older_keys=False), states.tokens)
    np.testing.assert_allclose(stored.means()[0], without, atol=1e-3)


def as_sentence_model(folder, pooling, prompt=None):
    (folder / "1_Pooling").mkdir()
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    files = {
        "modules.json": [
            {"path": k, "type": f"sentence_transformers.models.{v}"} for k, v in modules.items()
        ],
        "sentence_bert_config.json": {"max_seq_length": 10, "do_lower_case": True},
        "config_sentence_transformers.json": {
            "prompts": {"a": prompt},
            "default_prompt_name": prompt and "a",
        },
        "1_Pooling/config.json": pooling,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda h: h[0]),
        ({"pooling_mode": ["lasttoken", "max"]}, lambda h: torch.cat([h[-1], h.amax(0)])),
        ({"pooling_mode": "mean", "include_prompt": False}, lambda h: h[3:].mean(0)),
        ({"pooling_mode": "weightedmean"}, lambda h: torch.arange(1.0, len(h) + 1) @ h),
    ],
)
def test_a_sentence_model_gets_its_own_prompt_case_and_pooling(pooling, expected, words, tmp_path, cache):
    model, tokenizer = save_model(tmp_path, words)
    as_sentence_model(tmp_path, pooling, prompt="der tisch ")
    states = open_states(tmp_path, ["Mann hofft", "", "übt " * 5])
    last = model(torch.tensor([tokenizer.encode("der tisch mann hofft").ids])).last_hidden_state[0].detach()
    np.testing.assert_allclose(states.means()[0], expected(last) / expected(last).norm(), atol=1e-3)
    assert states.lengths.tolist() == [6, 0, 9]
    assert states.transformer().spans("Mann hofft", 400)[2:5].tolist() == [[0, 0], [0, 4], [5, 10]]


@pytest.mark.parametrize(("given", "length"), [(None, 10), (14, 14), (400, 20)])
def test_a_sentence_model_sets_the_default_length(given, length, words, stories, tmp_path, cache):
    save_model(tmp_path, words)
    as_sentence_model(tmp_path, {})
    settings = TextSettings(text="story", encoder=str(tmp_path), max_tokens=given)
    task = TextTask(stories.assign(story=stories["story"] + " der" * 30), settings)
    assert task.fold(0).settings.max_tokens == task.states.lengths.max() == length


def test_a_run_in_format_2_reads_its_encoder_as_it_was_trained(trained, tmp_path):
    folder = shutil.copytree(trained[1].path, tmp_path / "run")
    values = read_document(folder / "preparation.json")["values"]
    encoder = {k: v for k, v in values.pop("reader").items() if k not in ("conventions", "older_keys")}
    write_document(folder / "preparation.json", {"format": 2, "values": values | {"encoder": encoder}}, {})
    assert bt.load(folder)._store.preparation.reader == replace(
        trained[1]._store.preparation.reader, older_keys=False
    )


def test_the_cache_drops_old_texts_and_can_be_emptied(words, tmp_path, cache, monkeypatch):
    save_model(tmp_path / "model", words)

    def use(*texts):
        states = open_states(tmp_path / "model", texts)
        [*states.fill()]
        return states

    def held():
        return [not each for each in every.cache.lacking([*map(every._key, range(3))])]

    every = open_states(tmp_path / "model", ["der mann", "die prüfung", "der tisch"])
    (earlier_layout := cache / f"{every.encoder.checksum}.1.sqlite").touch()
    use("der mann", "die prüfung")
    assert held() == [True, True, False] and not earlier_layout.exists()
    dropped = every.padded(np.array([1]), 400)[0][0, 1].tobytes()
    assert dropped in every.cache.path.read_bytes()
    monkeypatch.setattr(caching, "MOST_BYTES", 1300)  # Each text takes 624.
    use("der mann")
    use("der tisch")
    assert held() == [True, False, True] and dropped not in every.cache.path.read_bytes()
    use("der mann", "die prüfung", "der tisch")
    assert held() == [True] * 3
    monkeypatch.setattr(caching, "MOST_BYTES", 10**9)
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda now=time.time: now() + 31 * 86_400)
        use("der tisch")
    assert held() == [False, False, True]
    assert main(["clear-cache"]) == 0 and not [*cache.glob("*.sqlite*")] and every.encoder.is_here


def test_encoding_goes_on_where_it_stopped(words, stories, tmp_path, cache, encoded, monkeypatch):
    monkeypatch.setattr(serving, "_TOKENS_AT_ONCE", 200)
    save_model(tmp_path / "model", words)
    texts = stories["story"].tolist()
    assert 0 < next(open_states(tmp_path / "model", texts).fill()) < 1
    states = open_states(tmp_path / "model", texts * 2)
    assert [*states.fill()][-1] == 1
    states.padded(np.arange(480), 400)
    assert sum(encoded) == len(set(texts))
    states.cache.path.write_bytes(b"damaged" * 100)
    with pytest.raises(bt.InputError, match="delete it"):
        states.means()


def test_the_parts_of_a_network_over_an_encoder_move_at_their_paces(trained):
    network = bt.load(trained[1].path).network()
    before = {name: weight.detach().clone() for name, weight in network.named_parameters()}
    optimisers = at_paces(network, PACES, TextSettings(text="story", learning_rate=0.01, weight_decay=0))
    sum(weight.sum() for weight in network.parameters()).backward()
    with torch.no_grad():
        for optimiser in optimisers:
            optimiser.step(1)  # Adam's first step is as long as its rate.
    steps = {
        (name.split(".")[0], round((before[name] - w).mean().item(), 4))
        for name, w in network.named_parameters()
    }
    assert steps == {("recurrent", 0.01), ("head", 0.04), ("mix", 0.05), ("narrow", 0.002)}


def test_a_comparison_learns_and_predicts_without_keeping_new_texts(trained):
    _, run = trained
    assert (
        run.scores.loc[["gru", "blend"], "macro_f1"].min() > 0.9
        and run.scores.loc["embedding", "auroc"] > 0.8
    )
    assert "--encoder" not in " ".join(run.results["advice"])
    assert run.network().mix.std() > 0

    path = Cache(run._store.preparation.reader).path

    def kept():
        return sqlite3.connect(path).execute("SELECT count(*) FROM texts").fetchone()

    before = kept()
    new = pd.DataFrame({"story": ["tisch hofft der mann sitzt und denkt", "", "am am tisch fürchtet"]})
    for model in ("gru", "blend"):
        coded = bt.load(run.path).predict(new, model=model)
        assert coded[["hope", "work", "fear"]].to_numpy().tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert kept() == before


def test_elsewhere_the_encoder_must_be_named_once_and_be_the_same(trained, words, tmp_path, cache):
    folder, run = trained
    new = pd.DataFrame({"story": TEXTS})
    with pytest.raises(bt.InputError, match="give --encoder FOLDER once"):  # The stored path is still there.
        run.predict(new, model="gru")
    assert len(run.predict(new, model="tfidf")) == 4
    save_model(tmp_path / "other", words, seed=1)
    with pytest.raises(bt.InputError, match="not those that the run was trained with"):
        run.predict(new, model="gru", encoder=tmp_path / "other")
    moved = shutil.copytree(folder, tmp_path / "moved")
    pd.testing.assert_frame_equal(run.predict(new, model="gru", encoder=moved), run.predict(new, model="gru"))
    shutil.copy(tmp_path / "other/model.safetensors", moved)
    with pytest.raises(bt.InputError, match="has moved or changed"):
        run.predict(new, model="gru")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"checksum": "../model/config"}, "damaged"),
        ({"width": 10**9}, "damaged"),
        ({"layers": [0, 1, 2]}, "damaged"),
        (
            {"checksum": "0" * 64, "revision": "0" * 40, "name": "google-bert/bert-base-uncased"},
            "give --encoder google",
        ),
        ({"checksum": "0" * 64, "revision": "0" * 40, "name": "a; b"}, "give --encoder FOLDER"),
    ],
)
def test_what_a_run_says_of_its_encoder_is_not_acted_on(trained, stored, message, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "backthrough.tasks.shared.words.hub.Source.fetch", lambda *_: pytest.fail("a file was sought")
    )
    folder = shutil.copytree(trained[1].path, tmp_path / "run")
    for name in "preparation.json", "refit.json":
        document = read_document(folder / name)
        document["values"]["reader"] |= stored
        write_document(folder / name, document)
    with pytest.raises(bt.InputError, match=message):
        bt.load(folder).predict(pd.DataFrame({"story": TEXTS}), model="gru")


def test_no_code_pickle_or_random_weight_is_used(words, tmp_path, cache):
    folder = tmp_path / "model"
    save_model(folder, words)
    config = json.loads((folder / "config.json").read_text())

    def states(**changes):
        (folder / "config.json").write_text(json.dumps(config | changes))
        return open_states(folder, TEXTS).means()

    odd = dict.fromkeys(
        ["attn_implementation", "_attn_implementation_internal", "transformers_weights"], "other"
    )
    assert np.array_equal(states(), states(**odd, quantization_config={"quant_method": "other"}))
    with pytest.raises(bt.InputError, match="code of its own, which is never run"):
        states(auto_map={"AutoModel": "model.Mine"})
    with pytest.raises(bt.InputError, match="of the type 'gpt2'"):
        states(model_type="gpt2")
    with pytest.raises(bt.InputError, match="weights are missing"):
        states(num_hidden_layers=5)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(bt.InputError, match="Pickled weights are not read"):
        states()


def test_a_hub_model_is_pinned_to_its_commit(words, stories, quick, tmp_path, cache, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    name, home = "google-bert/bert-base-uncased", tmp_path / "models--google-bert--bert-base-uncased"
    options = quick | {"encoder": name, "epochs": 1, "out": tmp_path / "run"}
    with pytest.raises(bt.InputError, match=r"cannot be reached.*Connect once, or copy the model's folder"):
        bt.compare_text(stories, **options)

    def publish(commit, seed):
        save_model(home / "snapshots" / commit, words, seed)
        (home / "refs").mkdir(exist_ok=True)
        (home / "refs/main").write_text(commit)

    def record_no_modules(commit):
        (home / ".no_exist" / commit).mkdir(parents=True)
        (home / ".no_exist" / commit / "modules.json").touch()

    publish("a" * 40, 0)
    with pytest.raises(bt.InputError, match=r"modules\.json is not in the cache"):  # It may have a prompt.
        bt.compare_text(stories, **options)
    record_no_modules("a" * 40)
    record_no_modules("b" * 40)
    run = bt.compare_text(stories, **options)
    expected = run.predict(stories, model="gru")
    assert run.settings["revision"] == "a" * 40
    publish("b" * 40, 1)
    shutil.rmtree(cache)
    pd.testing.assert_frame_equal(run.predict(stories, model="gru", encoder=name), expected, atol=1e-3)
    (run.path / "results.json").unlink()
    with pytest.raises(bt.InputError, match=r"--revision was a+ and is now b+"):
        bt.compare_text(stories, **options)


def test_without_transformers_the_message_says_what_to_do(trained, stories, quick, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(bt.InputError, match=r"pip install .*\[encoder\]"):
        bt.compare_text(stories, **quick, encoder=trained[0], out=tmp_path)
    with pytest.raises(bt.InputError, match=r"pip install .*\[encoder\]"):
        trained[1].predict(stories, model="gru")
    assert trained[1].predict(stories, model="tfidf")["hope"].equals(stories["hope"])

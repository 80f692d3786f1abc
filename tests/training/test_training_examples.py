"""The examples reach the result of one process."""

import random
import re

import pytest
from support import jobs

torch = pytest.importorskip("torch")

EXAMPLES = jobs.ROOT / "examples"


@pytest.mark.slow
def test_digits_reach_the_same_weights_on_1_3_and_4_ranks(tmp_path):
    weights = []
    for ranks in (None, 3, 4):
        output = jobs.run(ranks, EXAMPLES / "train.py", "--save", tmp_path / "weights.pt").stdout
        assert output.startswith(f"training on {ranks or 1} rank")
        assert float(re.fullmatch(r"test accuracy: (.*)%", output.splitlines()[-1])[1]) >= 95
        weights.append(torch.load(tmp_path / "weights.pt"))
        torch.testing.assert_close(weights[-1], weights[0], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_tensor_parallel_mlp_matches_the_whole_one():
    output = jobs.run(3, EXAMPLES / "tensor_parallel.py").stdout
    split, whole, gap = map(float, re.findall(r": (\d\.[-\de]+)", output))
    assert split == pytest.approx(whole, rel=1e-4)
    assert gap < 1e-5


def make_model(folder, words):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, words[0])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": len(words), "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(folder)
    return model.eval()


def losses(output):
    return {
        (int(step), kind): float(x) for step, kind, x in re.findall(r"step (\d+): (\w+) loss (\S+)", output)
    }


@pytest.mark.slow
def test_fine_tuning_resumes_on_other_ranks_with_the_result_of_one_process(tmp_path):
    words, rng = [f"w{number}" for number in range(20)], random.Random(0)
    model = make_model(tmp_path / "model", words)
    # 11 passages to train on, so an epoch ends with a batch of 1, which leaves a rank empty.
    passages = [[n % 20 for n in range(at, at + rng.randint(2, 17))] for at in rng.sample(range(20), 14)]
    (tmp_path / "text.txt").write_text("\n\n".join(" ".join(words[n] for n in ids) for ids in passages))

    def run(ranks, *options, check=True):
        usual = "text.txt --model model --length 16 --batch-size 5 --validation 0.2 --learning-rate 0.01"
        return jobs.run(ranks, EXAMPLES / "finetune.py", *usual.split(), *options, cwd=tmp_path, check=check)

    alone = losses(run(None, "--steps=7", "--save-every=4", "--micro-batch-size=5", "--workers=0").stdout)
    shared = "--checkpoint=run.pt", "--micro-batch-size=2"
    first = losses(run(2, "--steps=4", *shared).stdout)
    second = losses(run(None, "--steps=7", *shared, "--output=tuned").stdout)
    assert min(second) == (4, "validation")
    assert first | second == pytest.approx(alone, abs=1e-4)
    assert alone[7, "validation"] < alone[0, "validation"]

    for step, each in [(0, model), (7, type(model).from_pretrained(tmp_path / "tuned"))]:
        held_out = [torch.tensor([ids]) for ids in passages[11:]]
        total = sum(each(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in held_out)
        assert alone[step, "validation"] == pytest.approx(
            total / sum(x.numel() - 1 for x in held_out), abs=1e-4
        )

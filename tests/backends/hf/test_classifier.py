import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

import boolang
from boolang.backends.hf.classifier import Classifier

from ...models import VOCABULARY, byte_tokenizer, toy_backend


@pytest.fixture(scope="module", params=["gpt2", "bert"])
def saved(request, tmp_path_factory):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        request.param,
        vocab_size=VOCABULARY,
        max_position_embeddings=16,
        initializer_range=0.5,
        id2label={0: "SAD", 1: "GLAD"},
        **sizes,
    )
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    folder = tmp_path_factory.mktemp("judge")
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder), model


def alone(model, text):
    return model(torch.tensor([list(text.encode())])).logits.softmax(-1)[0, 1].item()


def test_a_batch_equals_each_text_alone(saved):
    folder, model = saved
    texts = ["good", "not good at all", "a <|end|> b"]
    expected = [alone(model, text) for text in texts]
    assert Classifier(folder)(texts, "glad").tolist() == pytest.approx(expected, abs=1e-5)


def test_a_long_text_is_judged_by_its_end_with_a_warning(saved):
    folder, model = saved
    with pytest.warns(boolang.BoolangWarning, match="only the last 16 tokens"):
        (probability,) = Classifier(folder)(["0123456789" * 3], "GLAD")
    assert probability == pytest.approx(alone(model, "4567890123456789"), abs=1e-5)


def test_a_wrong_label_is_refused_with_the_right_ones(saved):
    vm = boolang.VM(toy_backend(), models={"mood": saved[0]})
    with pytest.raises(boolang.OptionError, match="its labels are SAD and GLAD"):
        vm.prepare(boolang.compile(r"a&\[judge mood POSITIVE]"))


def test_a_language_model_is_no_judge(tiny):
    with pytest.raises(boolang.ModelError, match="not a trained classifier"):
        Classifier(tiny)


class OnMps(torch.Tensor):
    """Like a tensor on Apple's MPS, it must go to the CPU before it can be float64."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_probabilities_come_back_on_the_cpu(saved):
    def move(module, inputs, output):
        output.logits = output.logits.as_subclass(OnMps)

    classifier = Classifier(saved[0], "cpu")
    classifier._model.register_forward_hook(move)
    assert type(classifier(["good"], "glad")) is torch.Tensor

"""The recipes that export a model from torch. Each is named after the file that it writes."""

from functools import partial

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

BATCH = {0: "batch"}
PICTURES = {0: "batch", 2: "height", 3: "width"}
TOKENS = {0: "batch", 1: "seq"}


def export(path, model, inputs, outputs, dynamo=False):
    """inputs: name -> (example, dynamic axes); outputs: name -> dynamic axes."""
    axes = {name: dynamic for name, (_, dynamic) in inputs.items()}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes.values()),), "external_data": False}
    else:
        options = {"dynamic_axes": axes | outputs, "opset_version": 17}
    examples = tuple(example for example, _ in inputs.values())
    with torch.no_grad():
        torch.onnx.export(
            model.eval(),
            examples,
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamo=dynamo,
            **options,
        )


class Positional(nn.Module):
    """Gives a transformers model positional inputs and a tuple of outputs."""

    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, list(inputs), list(outputs)

    def forward(self, *args):
        result = self.model(**dict(zip(self.inputs, args, strict=True)))
        return tuple(result[name] for name in self.outputs)


def export_hf(path, model, inputs, outputs, **options):
    export(path, Positional(model, inputs, outputs), inputs, outputs, **options)


def pretrained(cls, repo, **options):
    return cls.from_pretrained(repo, attn_implementation="eager", **options)


def images(batch=1):
    return torch.randn(batch, 3, 224, 224), BATCH


class Block(nn.Module):
    """A residual block with the parameter names of timm's checkpoints."""

    def __init__(self, incoming, width, stride, bottleneck):
        super().__init__()
        self.channels = width * 4 if bottleneck else width
        if bottleneck:
            convs = [
                (incoming, width, 1, 1),
                (width, width, 3, stride),
                (width, self.channels, 1, 1),
            ]
        else:
            convs = [(incoming, width, 3, stride), (width, width, 3, 1)]
        self.depth = len(convs)
        for n, (depth, filters, window, step) in enumerate(convs, 1):
            setattr(
                self, f"conv{n}", nn.Conv2d(depth, filters, window, step, window // 2, bias=False)
            )
            setattr(self, f"bn{n}", nn.BatchNorm2d(filters))
        self.downsample = nn.Identity()
        if stride != 1 or incoming != self.channels:
            self.downsample = nn.Sequential(
                nn.Conv2d(incoming, self.channels, 1, stride, bias=False),
                nn.BatchNorm2d(self.channels),
            )

    def forward(self, x):
        y = x
        for n in range(1, self.depth + 1):
            y = getattr(self, f"bn{n}")(getattr(self, f"conv{n}")(y))
            if n < self.depth:
                y = functional.relu(y)
        return functional.relu(y + self.downsample(x))


class ResNet(nn.Module):
    def __init__(self, depths, bottleneck):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        channels = 64
        for stage, depth in enumerate(depths):
            blocks = []
            for i in range(depth):
                blocks.append(Block(channels, 64 << stage, 2 if stage and not i else 1, bottleneck))
                channels = blocks[-1].channels
            setattr(self, f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(channels, 1000)

    def features(self, x):
        x = functional.max_pool2d(functional.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))

    def forward(self, x):
        return self.fc(functional.adaptive_avg_pool2d(self.features(x), 1).flatten(1))


def resnet(repo, depths, bottleneck, path, open_axes=BATCH):
    model = ResNet(depths, bottleneck)
    model.load_state_dict(load_file(hf_hub_download(repo, "model.safetensors")))
    export(path, model, {"input": (images()[0], open_axes)}, {"logits": BATCH})


resnet18 = partial(resnet, "timm/resnet18.a1_in1k", (2, 2, 2, 2), False)
resnet18_open = partial(resnet18, open_axes=PICTURES)
resnet50 = partial(resnet, "timm/resnet50.a1_in1k", (3, 4, 6, 3), True)


def resnet50_int8(path):
    """ResNet-50 as onnxruntime's static quantiser writes it: QDQ, per channel, u8 x s8."""
    from onnxruntime import quantization as q
    from skimage import data, transform

    class Photos(q.CalibrationDataReader):
        photos = iter((data.chelsea(), data.coffee(), data.astronaut(), data.rocket()))

        def get_next(self):
            if (photo := next(self.photos, None)) is None:
                return None
            x = (transform.resize(photo, (224, 224)) - (0.485, 0.456, 0.406)) / (
                0.229,
                0.224,
                0.225,
            )
            return {"input": x.transpose(2, 0, 1)[None].astype(np.float32)}

    resnet50(source := path.with_name("float.onnx"))
    q.quantize_static(
        source,
        path,
        Photos(),
        per_channel=True,
        activation_type=q.QuantType.QUInt8,
        weight_type=q.QuantType.QInt8,
    )


def distilgpt2_int4(path):
    """From onnxruntime's 4-bit quantiser. It takes only MatMul, so each Gemm becomes one."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    distilgpt2_kv(source := path.with_name("float.onnx"))
    model, nodes = onnx.load(source), []
    for node in model.graph.node:
        plain = all(a.f == 1 or (a.name.startswith("trans") and not a.i) for a in node.attribute)
        if node.op_type == "Gemm" and plain:
            product = node.output[0] + "/product"
            nodes.append(onnx.helper.make_node("MatMul", node.input[:2], [product], product))
            node = onnx.helper.make_node("Add", [product, node.input[2]], node.output, node.name)
        nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def mobilenetv2(path):
    """The real architecture with random weights: for speed and agreement, not accuracy."""
    model = transformers.MobileNetV2ForImageClassification(
        transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    )
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.normal_(module.bias, 0.5, 0.1)
    with torch.no_grad():  # Calibrate BatchNorm, or the activations decay to nothing.
        model.train()(images(batch=8)[0])
    export(
        path,
        Positional(model, ["pixel_values"], ["logits"]),
        {"input": images()},
        {"logits": BATCH},
    )


def vit_b16(path):
    model = pretrained(transformers.ViTForImageClassification, "google/vit-base-patch16-224")
    export_hf(path, model, {"pixel_values": images()}, {"logits": BATCH})


class WithCache(nn.Module):
    """One graph for the prompt (past length 0) and for decoding, its KV cache as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache(config=self.model.config)
        for i, layer in enumerate(cache.layers):
            layer.lazy_initialization(past[2 * i], past[2 * i + 1])
            layer.keys, layer.values = past[2 * i], past[2 * i + 1]
        # Built here, so that tracing cannot freeze the past length.
        key_index = torch.arange(attention_mask.shape[1])
        query_index = torch.arange(input_ids.shape[1]) + past[0].shape[2]
        visible = (key_index <= query_index[:, None]) & attention_mask[:, None, None, :].bool()
        mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        logits = self.model(
            input_ids=input_ids,
            attention_mask=mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
        ).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


def distilgpt2_kv(path):
    model = pretrained(transformers.GPT2LMHeadModel, "distilbert/distilgpt2")
    inputs = {
        "input_ids": (torch.tensor([[464, 3139, 286]]), TOKENS),
        "attention_mask": (torch.ones(1, 8, dtype=torch.int64), {0: "batch", 1: "total"}),
        "position_ids": (torch.arange(5, 8)[None], TOKENS),
    }
    outputs = {"logits": TOKENS}
    for slot in (f"{i}.{kind}" for i in range(model.config.n_layer) for kind in ("key", "value")):
        inputs[f"past_key_values.{slot}"] = torch.randn(1, 12, 5, 64), {0: "batch", 2: "past"}
        outputs[f"present.{slot}"] = {0: "batch", 2: "total"}
    export(path, WithCache(model), inputs, outputs)


class Backbone(ResNet):
    """ResNet-50 without its classifier, as DETR calls it: for a list of feature maps."""

    def __init__(self):
        super().__init__((3, 4, 6, 3), bottleneck=True)
        del self.fc

    def forward(self, x):
        return [self.features(x)]


def detr_resnet50(path):
    """The checkpoint's backbone is timm's. Load the rest around a stand-in, then put it in."""
    repo, prefix = "facebook/detr-resnet-50", "model.backbone.conv_encoder.model."
    config = transformers.DetrConfig.from_pretrained(repo)
    config.backbone_config = transformers.ResNetConfig(depths=[1, 1, 1, 1], out_features=["stage4"])
    transformers.logging.set_verbosity_error()  # It would list every weight of the stand-in.
    model = pretrained(transformers.DetrForObjectDetection, repo, config=config)
    weights = load_file(hf_hub_download(repo, "model.safetensors"))
    model.model.backbone.model = backbone = Backbone()
    backbone.load_state_dict(
        {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}
    )
    inputs = {"pixel_values": (torch.randn(2, 3, 256, 320), PICTURES)}
    export_hf(path, model, inputs, {"logits": BATCH, "pred_boxes": BATCH})


def whisper_tiny_encoder(path):
    model = pretrained(transformers.WhisperModel, "openai/whisper-tiny").encoder
    inputs = {"input_features": (torch.randn(1, 80, 3000), BATCH)}
    export_hf(path, model, inputs, {"last_hidden_state": BATCH})

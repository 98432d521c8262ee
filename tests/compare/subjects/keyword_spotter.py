"""A keyword spotter. Running this file writes model.onnx, traced on a clip of 40 frames."""

from pathlib import Path

import torch
from torch import nn

BANDS, WIDTH, KEYWORDS = 16, 24, 10


class Stage(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.conv = nn.Conv1d(inputs, WIDTH, 3, padding=1)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.norm.running_mean.normal_(std=0.2)
        self.norm.running_var.uniform_(0.1, 0.5)

    def forward(self, x):
        return self.norm(self.conv(x)).relu()


class TimeAverage(nn.Module):
    def forward(self, x):
        frames = int(x.shape[-1])
        return x.sum(-1) / frames


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(Stage(BANDS), Stage(WIDTH), Stage(WIDTH))
        self.clip_summary = TimeAverage()
        self.classifier = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, KEYWORDS)
        )

    def forward(self, features):
        return self.classifier(self.clip_summary(self.stages(features)))


def build():
    torch.manual_seed(0)
    return Spotter().eval(), {"features": torch.randn(2, BANDS, 52)}


if __name__ == "__main__":
    torch.onnx.export(
        build()[0],
        (torch.randn(1, BANDS, 40),),
        Path(__file__).with_name("model.onnx"),
        dynamo=False,
        opset_version=17,
        input_names=["features"],
        output_names=["logits"],
        dynamic_axes={"features": {0: "batch", 2: "frames"}, "logits": {0: "batch"}},
    )

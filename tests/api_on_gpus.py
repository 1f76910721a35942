"""Run by the tests on real or simulated GPUs: every call of lib.api, on a module that `cuda()` has moved."""

import torch
from torch import nn

from lib import api
from lib.export.runtimes import ProgramModel
from lib.models import Card


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.classes, self.boxes = nn.Linear(32, 5), nn.Linear(32, 4)

    def forward(self, pictures):
        features = self.body(pictures).flatten(1)
        return self.classes(features), self.boxes(features)


torch.manual_seed(0)
net, batches = TwoHeads().cuda().eval(), [torch.randn(16, 3, 16, 16) for _ in range(3)]
assert next(net.parameters()).is_cuda
small = api.prune_channels(net, [batch.cuda() for batch in batches], max_macs="60%")
results = [small, api.sparsify(net, batches), api.distill(small, net, batches, epochs=1)]
assert api.compare(net, small, batches)["change"].gt(0).all()
assert api.profile(net, batches[0])["macs"].sum() > 0
files = api.export(small, batches, "exported", ["int8", "pt2"], max_drop=50)
assert all(x.is_cuda for x in ProgramModel(files["pt2"], Card("", [], 0, [0], [1]))(batches[0].cuda()))
api.save(small, "small.pt")
results.append(api.load("small.pt", TwoHeads().cuda()))


def score(network):
    pictures = batches[0].cuda()
    return 100 - 100 * (network(pictures)[0] - net(pictures)[0]).square().mean().item()


results.append(api.fastest(net, batches, "by-error", 30, runtime="onnx", remove="resolution").model)
results.append(api.fastest(net, batches, "by-score", 1, score=score, runtime="pytorch", evaluations=2, epochs=1).model)
assert all(next(result.parameters()).is_cuda for result in results)

"""The open-set Deformable DETR."""

import torch.nn.functional as F
from detectron2.modeling import Backbone
from torch import Tensor

from d2ext.modeling.detector import Candidates, Detector
from ssopdet.decoder import Decoder
from ssopdet.denoising import NoisyBoxes
from ssopdet.encoder import Encoder, Projections
from ssopdet.queries import LearnedQueries, TwoStageQueries
from ssopdet.structures import Memory, Output
from ssopdet.wmff import WMFF


class SSOPDet(Detector):
    """Detects K known classes and an unknown one. Each query gives one detection, with one label.

    Args:
        backbone: Gives features of strides 8, 16 and 32.
        projections: Needed unless the backbone is a pyramid of the transformer's width.
        nms_threshold: 1 turns NMS off, as one-to-one matching allows.
    """

    rotated = False
    open_set = True
    class_layers = ("class_head",)

    def __init__(
        self,
        *,
        backbone: Backbone,
        projections: Projections | None,
        encoder: Encoder,
        wmff: WMFF | None,
        queries: LearnedQueries | TwoStageQueries,
        decoder: Decoder,
        nms_threshold: float = 1.0,
    ) -> None:
        super().__init__()
        if decoder.refine_boxes != isinstance(queries, TwoStageQueries):
            raise ValueError("refine_boxes goes with two-stage queries, and only with them.")
        self.backbone, self.projections, self.encoder = backbone, projections, encoder
        self.wmff, self.queries, self.decoder = wmff, queries, decoder
        self.nms_threshold = nms_threshold

    def encode(self, images: Tensor) -> Memory:
        features = list(self.backbone(images).values())
        levels = features if self.projections is None else self.projections(features)
        tokens, shapes = self.encoder(levels)
        if self.wmff is not None:
            tokens = self.wmff(tokens, shapes)
        return Memory(tokens, shapes, features[1].detach().mean(dim=1))

    def decode(
        self, memory: Memory, *, noisy: NoisyBoxes | None = None, selection: Tensor | None = None
    ) -> Output:
        """Decode the ordinary queries, and beside them any denoising ones.

        Args:
            selection: The tokens to use as two-stage queries, so that passes line up.
        """
        if noisy is None:
            queries = self.queries(memory, selection)
            return Output(self.decoder(queries, memory), queries.proposals)
        assert isinstance(self.queries, TwoStageQueries), "Denoising needs two-stage queries."
        queries = self.queries(memory, selection, noisy.boxes)
        count = queries.content.shape[1] - noisy.boxes.shape[1]
        both = self.decoder(queries, memory, noisy.visibility(count))
        return Output(
            both.queries(slice(count)), queries.proposals, both.queries(slice(count, None))
        )

    def candidates(self, images: Tensor) -> Candidates:
        output = self.decode(self.encode(images))
        scores, classes = output.prediction.logits[-1].sigmoid().max(dim=-1)
        height, width = images.shape[2:]
        boxes = output.prediction.boxes[-1] * scores.new_tensor([width, height, width, height])
        return Candidates(F.pad(boxes, (0, 1)), scores, classes)

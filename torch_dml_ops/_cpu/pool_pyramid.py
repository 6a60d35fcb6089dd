import torch
from torch import Tensor

from .._planning.boxes import bad_box
from .._planning.pyramid import Pyramid
from .roi_align import Sampling, align_into
from .roi_pool import pool_into
from .roi_structs import features, geometry


def pool_pyramid(
    maps: list[Tensor], rois: Tensor, pyramid: Pyramid, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    """Each level writes its boxes' rows of one output."""
    output = maps[0].new_empty(len(rois), maps[0].shape[1], *pyramid.bins)
    indices = torch.empty_like(output, dtype=torch.int32) if with_indices else None
    is_new = True
    for input, scale, rows in zip(maps, pyramid.scales, pyramid.rows_by_level(rois), strict=True):
        if not len(rows):
            continue
        own = rois.index_select(0, rows)
        fields = {"geometry": geometry(input, own, scale, output, rows, is_new), "input": features(input)}
        if pyramid.takes_maxima:
            kernel, fields["indices"] = pool_into, None if indices is None else indices.data_ptr()
        else:
            kernel, fields["sampling"] = align_into, Sampling(ratio=pyramid.ratio, aligned=pyramid.aligned)
        if bad := kernel(input.dtype, output=output.data_ptr(), **fields):
            raise bad_box("pool_pyramid", rois, int(rows[bad - 1]), len(input), scale)
        is_new = False
    return output, indices

// The boxes of roi_pool and roi_align.
#pragma once

#include "order.h"

struct Geometry {
  const void* rois;  // [boxes, 5], in the type that the features are computed in
  double spatial_scale;
  int64_t boxes, images, channels, height, width, pooled_height, pooled_width;
  const int64_t* rows;  // each box's row of the output, if other calls fill the rest of it
  int64_t new_rows;     // of the output, if none has been written yet

  int64_t row_of(int64_t box) const { return rows ? rows[box] : box; }
  int64_t new_elements() const { return new_rows * channels * pooled_height * pooled_width; }
};

// torchvision truncates the batch index.
template <class R> bool names_an_image(R index, int64_t images) { return index > -1 && double(index) < images; }

// The first bad box's row plus one, or kOk.
template <class R> int64_t check_boxes(const Geometry& geometry) {
  for (int64_t row = 0; row < geometry.boxes; ++row) {
    const R* roi = (const R*)geometry.rois + 5 * row;
    bool good = names_an_image(roi[0], geometry.images);
    for (int i = 1; i < 5; ++i) good &= __builtin_fabs(roi[i] * R(geometry.spatial_scale)) <= 1 << 30;
    if (!good) return row + 1;
  }
  return kOk;
}

// Clamped, in case another thread has rewritten the boxes since they were checked.
template <class R> int64_t image_of(const Geometry& geometry, int64_t box) {
  return clamp<int64_t>(((const R*)geometry.rois)[5 * box], 0, geometry.images - 1);
}

template <class R> [[nodiscard]] bool order_by_image(const Geometry& geometry, Order& order) {
  return order.make(geometry.boxes, [&](int64_t box) { return image_of<R>(geometry, box); });
}

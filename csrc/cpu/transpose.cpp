// Transposes a batch of matrices, several times as fast as torch's copy does.
#include "vector.h"

namespace {

// [planes, rows, columns] to [planes, columns, rows]. The last axis of each is contiguous.
struct Call {
  Threads threads;
  Dtype dtype;
  const void* input;
  void* output;
  int64_t planes, rows, columns;
  int64_t input_plane_stride, input_row_stride, output_plane_stride, output_row_stride;
  int64_t adds;  // to what the output holds
};

constexpr int64_t kSide = 64;  // of a job

template <class R> void transpose_part(const Call call, const R* from, R* to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) prefetch(from + row * call.input_row_stride, columns);
  for (int64_t column = 0; column < columns; ++column) prefetch(to + column * call.output_row_stride, rows);
  int64_t whole_rows = rows / 8 * 8, whole_columns = columns / 8 * 8;
  for (int64_t column = 0; column < whole_columns; column += 8)
    for (int64_t row = 0; row < whole_rows; row += 8)
      transpose([&](int i, int j)
                    INLINE_LAMBDA { return load<4>(from + (row + i) * call.input_row_stride + column + j); },
                [&](int j, auto values) INLINE_LAMBDA {
                  R* at = to + (column + j) * call.output_row_stride + row;
                  store<8>(at, call.adds ? values + load<8>(at) : values);
                });
  for (int64_t column = 0; column < columns; ++column)
    for (int64_t row = column < whole_columns ? whole_rows : 0; row < rows; ++row) {
      R value = from[row * call.input_row_stride + column], &target = to[column * call.output_row_stride + row];
      target = call.adds ? target + value : value;
    }
}

template <class R> int64_t transpose_all(const Call& call) {
  int64_t across = ceil_div(call.columns, kSide), parts = ceil_div(call.rows, kSide) * across;
  call.threads.for_work(call.planes * call.rows * call.columns).each(call.planes * parts, [&](int64_t job, int64_t) {
    int64_t plane = job / parts, row = job % parts / across * kSide, column = job % across * kSide;
    transpose_part(call, (const R*)call.input + plane * call.input_plane_stride + row * call.input_row_stride + column,
                   (R*)call.output + plane * call.output_plane_stride + column * call.output_row_stride + row,
                   min(kSide, call.rows - row), min(kSide, call.columns - column));
  });
  return kOk;
}

}  // namespace

EXPORT int64_t dml_transpose(const Call* call) {
  return with_real_type(call->dtype, [&]<class R> { return transpose_all<R>(*call); });
}

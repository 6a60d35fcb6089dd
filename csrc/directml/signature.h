// What the guard and the repeats know of a call.
#pragma once

#include "views.h"

constexpr int kMostArguments = 16, kMostNumbers = 4;

// Whether Python, in the call that it is serving on this thread, has run no kernel of torch's but to allocate.
extern thread_local bool has_only_allocated;

// A hash of torch's settings and of the arguments: all but the values in their tensors on DirectML.
// It can leave the ordinary floats among them open, so that a call with other floats has the same hash.
struct Signature {
  uint64_t hash = 0;
  bool known = true, leaves_open;
  int count = 0, open = 0;
  const Tensor* earlier[kMostArguments];
  double numbers[kMostNumbers];  // the open ones

  // The owner is mixed in alone: two addresses can differ in just the bits that their next words do.
  Signature(const void* owner, bool leaves_open) : leaves_open(leaves_open) {
    add(uint64_t(owner)), add(torch.settings());
  }

  // The hash with the open numbers in it.
  uint64_t closed() const {
    Signature all = *this;
    for (int i = 0; i < open; ++i) all.add(__builtin_bit_cast(uint64_t, numbers[i]));
    return all.hash;
  }

  void add(uint64_t word) {
    auto product = (unsigned __int128)(hash ^ word ^ 0x2d358dccaa6c78a5) * 0x9e3779b97f4a7c15;
    hash = uint64_t(product) ^ uint64_t(product >> 64);
  }

  // torch refuses a number that float16 cannot hold, so an open one still says whether it is such a number.
  void add_float(double number) {
    double size = __builtin_fabs(number);
    bool is_open = leaves_open && open < kMostNumbers && size >= __FLT_MIN__ && size <= __FLT_MAX__;
    add(is_open), add(is_open ? size > 65504 : __builtin_bit_cast(uint64_t, number));
    if (is_open) numbers[open++] = number;
  }

  void add_host_tensor(const Tensor& tensor) {
    add(tensor.rank << 8 | (tensor.flags & Tensor::kIsNumber));
    for (int64_t axis = 0; axis < tensor.rank; ++axis) add(tensor.size(axis)), add(tensor.stride(axis));
    known &= tensor.device_type == Tensor::kCpu && tensor.storage;
    if (!known || tensor.rank || !(known = tensor.item_size() && tensor.storage->data)) return;
    const char* value = tensor.storage->data + tensor.offset * tensor.item_size();
    if (tensor.dtype == Tensor::kFloat32) return add_float(*(const float*)value);
    if (tensor.dtype == Tensor::kFloat64) return add_float(*(const double*)value);
    uint64_t bits = 0;
    __builtin_memcpy(&bits, value, tensor.item_size());
    add(bits);
  }

  void add_device_tensor(const Tensor& tensor, bool in_list) {
    add(tensor.core->sizes.size() << 8 | is_partial(&tensor) << 7 | offset_of(&tensor) % kAlignment);
    for (int64_t size : tensor.core->sizes) add(size);
    for (int64_t stride : tensor.core->strides) add(stride);
    for (int i = 0; i < count; ++i)
      if (allocation_of(earlier[i]) == allocation_of(&tensor)) add(~i), add(offset_of(&tensor) - offset_of(earlier[i]));
    if (!in_list) earlier[count++] = &tensor;
  }

  void add(const Value& value, bool in_list = false) {
    add(value.tag);
    switch (value.tag) {
      case Value::kNone: return;
      case Value::kInt: return add(value.number);
      case Value::kDouble: return add_float(__builtin_bit_cast(double, value.number));
      case Value::kBool: return add(uint8_t(value.number));
      case Value::kDevice: return add(uint16_t(value.number));
      case Value::kString:
        for (const char* letter = value.string->text(); *letter; ++letter) add(*letter);
        return;
      case Value::kList:
        add(value.list->items.size());
        for (const Value& item : value.list->items) add(item, true);
        return;
      case Value::kTensor: {
        const Tensor& tensor = *value.tensor;
        if (!tensor.is_defined()) return;
        add(tensor.dtype << 16 | tensor.device_type << 8 | tensor.device_index), add(tensor.keys);
        return tensor.is_directml() ? add_device_tensor(tensor, in_list) : add_host_tensor(tensor);
      }
      default: known = false;
    }
  }
};

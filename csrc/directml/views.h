// Views that share their base's memory, at any offset (see docs/directml.md).
#pragma once

#include "layout.h"

// DirectML binds memory only at a multiple of this many bytes.
constexpr uint64_t kAlignment = 16;

// The allocation that a tensor lies in, and its offset there in bytes.
Memory* allocation_of(const Tensor* tensor);
uint64_t offset_of(const Tensor* tensor);
// Whether it is a view of a part of its allocation.
bool is_partial(const Tensor* tensor);

// A view of none of the tensor's elements, or null.
Tensor* empty_view(Tensor* tensor);

// Each takes the arguments of its operator, and gives the view, or null if they are bad.
using View = Tensor*(const Value* arguments);

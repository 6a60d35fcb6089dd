// Lets layout.py check layout.h.
#include "layout.h"

#include "../export.h"

Torch torch;

EXPORT void dml_use_torch(const Torch* functions) { torch = *functions; }

// For the number 2.5, a float64 at offset 1 of its storage.
EXPORT int32_t dml_knows_host_tensor(const PythonTensor* object, const Tensor* tensor) {
  return object->tensor == tensor && tensor->references == 1 && tensor->weak_references == 1 && tensor->rank == 0 &&
         tensor->offset == 1 && tensor->count == 1 && tensor->item_size() == 8 && tensor->is_defined() &&
         tensor->device_type == Tensor::kCpu && !(tensor->flags & Tensor::kIsNumber) &&
         ((double*)tensor->storage->data)[1] == 2.5;
}

// For a tensor whose last axis has 3 elements, 7 apart.
EXPORT int32_t dml_knows_geometry(const Tensor* tensor, int64_t rank) {
  return tensor->rank == rank && tensor->size(rank - 1) == 3 && tensor->stride(rank - 1) == 7;
}

// For a new int16 tensor of shape (2, 3) and strides (1, 4). Each field is read only once those before it hold.
EXPORT int32_t dml_knows_device_tensor(const Tensor* tensor) {
  if (!tensor->is_directml() || tensor->item_size() != 2) return false;
  const Core* core = tensor->core;
  if (core->count != 6 || core->item_size != 2 || core->way_back || core->sizes.size() != 2 ||
      core->strides.size() != 2 || core->sizes[1] != 3 || core->strides[1] != 4)
    return false;
  void* resource;
  uint64_t offset, size = 0;
  if (call<int32_t>(core->memory, Memory::Slot::GetBuffer, &resource, &offset, &size) < 0) return false;
  call<uint32_t>(resource, IUnknown::Release);
  return size == 20;
}

// The private layouts of torch 2.4.1 and torch-directml 0.2.5, which no other native file knows.
// layout.py checks them against known tensors before anything rests on them.
#pragma once

#include <stdint.h>
#include <stdlib.h>

#ifdef _WIN32
constexpr bool kWindows = true;
#else
constexpr bool kWindows = false;
#endif

template <class Result = void, class... Args> Result call(const void* object, auto slot, Args... args) {
  return ((Result (*)(const void*, Args...))(*(void***)object)[int(slot)])(object, args...);
}

// The second of two virtual destructors exists only in GCC's tables, and shifts the slots after it.
constexpr int after_destructor(int slot) { return slot - kWindows; }

template <class Item> struct Vector {
  Item *first, *last, *capacity;

  Item* begin() const { return first; }
  Item* end() const { return last; }
  int64_t size() const { return last - first; }
  Item& operator[](int64_t i) const { return first[i]; }
};

// torch-directml

enum class IUnknown { QueryInterface = 0, AddRef = 1, Release = 2 };
constexpr int32_t kNoInterface = 0x80004002;

// A COM object for a range of GPU memory. Its first three methods each give an ID3D12Resource, an offset and a size.
struct Memory {
  enum class Slot { GetBuffer = 3, GetCopySource, GetCopyTarget, Upload, Download };
  void* const* methods;
};

struct Tensor;

// What makes torch-directml's own view at an offset, which is a copy, follow its base.
struct WayBack {
  void* com[2];
  Tensor* base;
  void* view;
  Vector<int64_t> sizes, strides;
  int64_t offset;
};

// The COM object in each tensor, which `detach()` shares.
struct Core {
  enum class Slot { SetGeometry = 3, Clone = 8, Refresh = 10, GetBuffer = 19, Attach = 22 };
  void *com[2], *backend;
  Memory* memory;
  Vector<int64_t> sizes, strides;
  int32_t dtype;
  WayBack* way_back;
  uint64_t version;
  int64_t count, item_size;
};

// torch

// c10::intrusive_ptr_target.
struct Counted {
  void** methods;
  uint32_t references, weak_references;

  void retain() { __atomic_add_fetch(&references, 1, __ATOMIC_RELAXED); }
  void release() {
    if (__atomic_sub_fetch(&references, 1, __ATOMIC_ACQ_REL)) return;
    if (__atomic_load_n(&weak_references, __ATOMIC_ACQUIRE) > 1) call(this, after_destructor(2));  // release_resources
    if (!__atomic_sub_fetch(&weak_references, 1, __ATOMIC_ACQ_REL)) call(this, after_destructor(1), 1);  // delete
  }
};

// A copy that is never freed.
template <class Object> Object* for_ever(Object object) {
  object.references = object.weak_references = 1 << 30;
  return &(*(Object*)malloc(sizeof(Object)) = object);
}

struct Storage : Counted {
  char* data;
};

// c10::TensorImpl. On DirectML the core has the geometry, and the fields for it here are stale.
struct Tensor : Counted {
  enum Slot {
    kIsContiguous = after_destructor(3),
    kHasStridesLike,
    kIsDense,
    kOffset = after_destructor(11),
    kSymbolicOffset = after_destructor(18)
  };
  enum : uint8_t { kCpu = 0, kDirectML = 20 };
  enum : uint8_t { kFloat16 = 5, kFloat32, kFloat64 };
  enum : uint8_t { kIsNumber = 0x80 };

  Storage* storage;
  void *autograd, *names, *version, *python[2];
  int64_t rank, geometry[10], offset, count;
  uint16_t dtype;
  uint8_t device_type, device_index, has_device, flags, more_flags[2];
  uint64_t keys;
  Core* core;  // on DirectML only

  // Up to five axes lie in the tensor itself.
  int64_t size(int64_t axis) const { return rank <= 5 ? geometry[axis] : ((int64_t*)geometry[0])[axis]; }
  int64_t stride(int64_t axis) const { return rank <= 5 ? geometry[5 + axis] : size(rank + axis); }
  bool is_defined() const { return has_device; }
  bool is_directml() const { return has_device && device_type == kDirectML; }
  // Of uint8, int8, int16, int32, int64, float16, float32, float64 and bool; 0 for the others.
  int item_size() const { return dtype < 12 ? "\1\1\2\4\10\2\4\10\0\0\0\1"[dtype] : 0; }
};

struct PythonTensor {
  void *header[2], *is_borrowed;
  Tensor* tensor;
};

enum MemoryFormat : int8_t { kContiguous, kPreserve, kChannelsLast, kChannelsLast3d };

struct String : Counted {
#ifdef _WIN32
  union {
    char short_text[16];
    const char* long_text;
  };
  uint64_t length, capacity;
  const char* text() const { return capacity < 16 ? short_text : long_text; }
#else
  const char* characters;
  const char* text() const { return characters; }
#endif
};

struct List;

// c10::IValue.
struct Value {
  enum Tag : uint32_t { kNone, kTensor, kDouble = 3, kInt = 5, kBool = 9, kString = 11, kList = 13, kDevice = 17 };
  union {
    int64_t number;
    Counted* object;
    Tensor* tensor;
    String* string;
    List* list;
  };
  Tag tag;

  // These two serve only the tags above.
  bool is_counted() const { return tag == kTensor ? tensor->is_defined() : tag == kString || tag == kList; }
  void release() const {
    if (is_counted()) object->release();
  }
};

struct List : Counted {
  Vector<Value> items;
};

struct Stack : Vector<Value> {
  // Puts a call's one result in the place of its arguments.
  void finish(Value* arguments, Tensor* result) {
    while (last > arguments) (--last)->release();
    *last++ = {{.tensor = result}, Value::kTensor};
  }
};

// c10::KernelFunction. With its last two entries null, torch boxes every call.
struct Kernel {
  Counted* functor;
  void (*boxed)(Counted*, void* const* op, uint64_t keys, Stack*);
  void *unboxed, *symbolic;

  void operator()(void* const* op, uint64_t keys, Stack* stack) const { boxed(functor, op, keys, stack); }
};

// c10::IntArrayRef, and std::optional of something as small as a dtype or a device.
struct Sizes {
  const int64_t* first;
  int64_t count;
};
template <int Bytes> struct Optional {
  uint8_t value[Bytes];
  bool is_given;
};

// Functions of torch's, which layout.py looks up.
struct Torch {
  void* (*tensor_data)(const void*, const void*);
  void (*copy)(Tensor** target, Tensor** source, bool non_blocking);
  void (*call_boxed)(void* dispatcher, void* const* op, Stack*);
  void (*cached_cast)(Tensor** result, int8_t dtype, Tensor** tensor, int8_t device_type);
  void (*set_autocast_enabled)(int8_t device_type, bool);
  void (*empty_strided)(Tensor** result, Sizes, Sizes strides, Optional<1> dtype, Optional<1> layout,
                        Optional<2> device, Optional<1> is_pinned);
  int8_t (*default_dtype)();
  bool (*is_deterministic)(void* context), (*fills_if_deterministic)(void* context);
  void *dispatcher, *context;

  bool fills_new_memory() const { return is_deterministic(context) && fills_if_deterministic(context); }
  // All of torch's global settings that an envelope or a repeated route may read.
  uint64_t settings() const { return default_dtype() << 2 | is_deterministic(context) << 1 | fills_new_memory(); }

  Tensor* allocate(int64_t rank, const int64_t* sizes, const int64_t* strides, uint8_t dtype, uint8_t adapter) const {
    Tensor* result;
    empty_strided(&result, {sizes, rank}, {strides, rank}, {{dtype}, true}, {}, {{Tensor::kDirectML, adapter}, true},
                  {});
    return result;
  }

  // A new tensor with the same core. A returned object's address goes after `this` on Windows, and before it elsewhere.
  Tensor* shallow_copy(Tensor* tensor) const {
    Tensor* result;
    kWindows ? tensor_data(&tensor, &result) : tensor_data(&result, &tensor);
    return result;
  }
};
extern Torch torch;

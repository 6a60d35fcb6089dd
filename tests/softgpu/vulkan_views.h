// lavapipe also loads for a shader's idle lanes, whose addresses can be anything. It checks them against the view, but
// then adds them as signed 32-bit numbers. So no view of an arena may reach 2 GiB.
#pragma once

#include <stdint.h>
#include <string.h>

extern "C" void* vkGetInstanceProcAddr(void* instance, const char* name);

namespace {

struct BufferViewCreateInfo {
  uint64_t head[3], buffer, format, offset, range;
};

int (*create_buffer_view)(void*, const BufferViewCreateInfo*, const void*, void*);
void* (*find_on_device)(void*, const char*);
using GetMemoryRequirements = void(void*, uint64_t, uint64_t*);

int create_short_view(void* device, const BufferViewCreateInfo* info, const void* allocator, void* view) {
  constexpr uint64_t kMostBytes = uint64_t{1} << 31;
  uint64_t needs[3];  // the buffer's size comes first
  ((GetMemoryRequirements*)find_on_device(device, "vkGetBufferMemoryRequirements"))(device, info->buffer, needs);
  BufferViewCreateInfo shorter = *info;
  if (shorter.range > kMostBytes && needs[0] - info->offset > kMostBytes) shorter.range = kMostBytes;
  return create_buffer_view(device, &shorter, allocator, view);
}

void* find_device_function(void* device, const char* name) {
  void* function = find_on_device(device, name);
  if (strcmp(name, "vkCreateBufferView")) return function;
  create_buffer_view = decltype(create_buffer_view)(function);
  return (void*)create_short_view;
}

void* find_vulkan_function(void* instance, const char* name) {
  void* function = vkGetInstanceProcAddr(instance, name);
  if (strcmp(name, "vkGetDeviceProcAddr")) return function;
  find_on_device = decltype(find_on_device)(function);
  return (void*)find_device_function;
}

}  // namespace

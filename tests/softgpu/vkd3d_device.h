// What the WSL and Wine libraries need of vkd3d. Its own headers would redeclare the D3D12 types.
#pragma once

#include <stdlib.h>

#include "adapter.h"

struct InstanceInfo {
  int type = 0;
  const void* next = nullptr;
  HRESULT (*signal_event)(HANDLE) = nullptr;
  HANDLE (*create_thread)(void* (*)(void*), void*) = nullptr;
  HRESULT (*join_thread)(HANDLE) = nullptr;
  size_t wchar_size = sizeof(WCHAR);
  void *get_proc_addr = nullptr, *extensions = nullptr;
  uint32_t extension_count = 0;
};

struct DeviceInfo {
  int type = 1;
  const void* next = nullptr;
  D3D_FEATURE_LEVEL level = D3D_FEATURE_LEVEL_11_0;
  void* instance = nullptr;
  const InstanceInfo* instance_info = nullptr;
  void *physical_device = nullptr, *extensions = nullptr;
  uint32_t extension_count = 0;
  void* parent = nullptr;
  LUID luid = kAdapterLuid;
};

extern "C" {
HRESULT vkd3d_create_device(const DeviceInfo*, REFIID, void**);
HRESULT vkd3d_serialize_root_signature(const void*, int, ID3DBlob**, ID3DBlob**);
HRESULT vkd3d_serialize_versioned_root_signature(const void*, ID3DBlob**, ID3DBlob**);
}

// Amends CheckFeatureSupport's answer. vkd3d offers tiled resources, but cannot map them; Intel's GPUs lack float64.
inline HRESULT amended(bool tiles, HRESULT result, D3D12_FEATURE feature, void* data) {
  if (SUCCEEDED(result) && feature == D3D12_FEATURE_D3D12_OPTIONS) {
    auto& options = *(D3D12_FEATURE_DATA_D3D12_OPTIONS*)data;
    options.TiledResourcesTier = tiles ? D3D12_TILED_RESOURCES_TIER_1 : D3D12_TILED_RESOURCES_TIER_NOT_SUPPORTED;
    if (getenv("SOFTGPU_NO_FLOAT64")) options.DoublePrecisionFloatShaderOps = false;
  }
  return result;
}

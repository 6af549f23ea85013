// Reads and writes an array's entries, whatever its dtype.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"

// Both round to the nearest even number, as a GPU does. Paddle's own conversions on the host don't.
inline uint16_t RoundToBfloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
using Float16 = _Float16;

inline size_t SizeOf(C_DataType type) {
  switch (type) {
    case BOOL: case UINT8: case INT8: return 1;
    case UINT16: case INT16: case FLOAT16: case BFLOAT16: return 2;
    case UINT32: case INT32: case FLOAT32: return 4;
    default: return 8;
  }
}

inline double Load(const void* array, size_t i, C_DataType type) {
  switch (type) {
    case BOOL: case UINT8: return static_cast<const uint8_t*>(array)[i];
    case INT32: return static_cast<const int32_t*>(array)[i];
    case INT64: return static_cast<const int64_t*>(array)[i];
    case BFLOAT16: return static_cast<float>(static_cast<const phi::dtype::bfloat16*>(array)[i]);
    case FLOAT16: return static_cast<const Float16*>(array)[i];
    case FLOAT32: return static_cast<const float*>(array)[i];
    case FLOAT64: return static_cast<const double*>(array)[i];
    default: abort();
  }
}

inline void Store(void* array, size_t i, C_DataType type, double value) {
  switch (type) {
    case BOOL: case UINT8: static_cast<uint8_t*>(array)[i] = value; break;
    case INT32: static_cast<int32_t*>(array)[i] = value; break;
    case INT64: static_cast<int64_t*>(array)[i] = value; break;
    case BFLOAT16: static_cast<uint16_t*>(array)[i] = RoundToBfloat16(value); break;
    case FLOAT16: static_cast<Float16*>(array)[i] = static_cast<float>(value); break;
    case FLOAT32: static_cast<float*>(array)[i] = value; break;
    case FLOAT64: static_cast<double*>(array)[i] = value; break;
    default: abort();
  }
}

// The nearest float to a / b. A GPU may multiply by a reciprocal, which is a few ulps off and overflows sooner. So only
// the digits are divided, and their remainder corrects them.
float divide(float a, float b) {
  uint top = (asuint(a) & 0x7fffff) | 0x800000, bottom = (asuint(b) & 0x7fffff) | 0x800000, below = top < bottom;
  uint a_exponent = (asuint(a) >> 23) & 0xff, b_exponent = (asuint(b) >> 23) & 0xff;
  uint quotient = uint(float(top << below) / float(bottom) * 8388608.0) - 7;
  uint rest = (top << (23 + below)) - quotient * bottom;
  [unroll] for (uint step = 8; step > 0; step >>= 1) {
    uint fits = rest >= step * bottom ? step : 0;
    quotient += fits;
    rest -= fits * bottom;
  }
  quotient += 2 * rest + (quotient & 1) > bottom ? 1 : 0;
  int exponent = int(a_exponent) - int(b_exponent) + 126 - int(below);
  uint size = min((uint(min(exponent, 254)) << 23) + quotient, 0x7f800000u), sign = (asuint(a) ^ asuint(b)) & 0x80000000;
  bool are_normal = a_exponent - 1 < 254 && b_exponent - 1 < 254 && exponent >= 0;
  return are_normal ? asfloat(sign | size) : a / (a_exponent == 255 && b_exponent - 1 < 254 ? (b < 0 ? -1 : 1) : b);
}

// The functions of pointwise.hlsl, on the operands a, b and c and the options p and q. A backward has the gradient in a.
// NaN is found by its bits, since a driver may assume that there is none.
static float p, q;

#define FUNCTION(name) float name(float a, float b, float c, uint record)

bool is_number(float a) { return !is_nan(asuint(a)); }
bool below(float a, float b) { return a < b && is_number(a) && is_number(b); }
bool at_most(float a, float b) { return a <= b && is_number(a) && is_number(b); }
float within(float a, float low, float high) { return is_number(a) ? min(max(a, low), high) : a; }
float sigmoid(float a) { return 1 / (1 + exp(-a)); }
float signed_tanh(float a) { return asfloat((asuint(hyperbolic_tangent(abs(a))) & ~SIGN) | (asuint(a) & SIGN)); }

FUNCTION(MOVE) { return a; }
FUNCTION(CAST) { return a; }
FUNCTION(WHERE) { return c != 0 ? a : b; }
FUNCTION(AND) { return a * b; }
FUNCTION(OR) { return max(a, b); }
FUNCTION(XOR) { return abs(a - b); }
FUNCTION(EQUAL) { return at_most(a, b) && a >= b ? 1 : 0; }
FUNCTION(UNEQUAL) { return at_most(a, b) && a >= b ? 0 : 1; }
FUNCTION(LESS) { return below(a, b) ? 1 : 0; }
FUNCTION(AT_MOST) { return at_most(a, b) ? 1 : 0; }

FUNCTION(ADD) { return a + p * b; }
FUNCTION(SUBTRACT) { return a - p * b; }
FUNCTION(MULTIPLY) { return a * b; }
FUNCTION(DIVIDE) { return divide(a, b); }
FUNCTION(ADD_PRODUCT) { return a + p * b * c; }
FUNCTION(ADD_QUOTIENT) { return a + divide(p * b, c); }
FUNCTION(LERP) { return abs(c) < 0.5 ? a + c * (b - a) : b + (c - 1) * (b - a); }  // from the nearer end
FUNCTION(ABS) { return asfloat(asuint(a) & ~SIGN); }
FUNCTION(RSQRT) { return 1 / sqrt(a); }
FUNCTION(MAXIMUM) { return below(a, b) || !is_number(b) ? b : a; }
FUNCTION(MINIMUM) { return below(b, a) || !is_number(b) ? b : a; }
FUNCTION(CLAMP) { return within(a, p, q); }

FUNCTION(THRESHOLD) { return at_most(a, p) ? q : a; }
FUNCTION(THRESHOLD_BACKWARD) { return at_most(b, p) ? 0 : a; }
FUNCTION(HARDTANH_BACKWARD) { return at_most(b, p) || at_most(q, b) ? 0 : a; }
FUNCTION(LEAKY_RELU) { return below(0, a) ? a : a * p; }
FUNCTION(LEAKY_RELU_BACKWARD) { return below(0, b) ? a : a * p; }
FUNCTION(HARDSIGMOID) { return within(a + 3, 0, 6) / 6; }
FUNCTION(HARDSIGMOID_BACKWARD) { return below(abs(b), 3) ? a / 6 : 0; }
FUNCTION(HARDSWISH) { return a * (within(a + 3, 0, 6) / 6); }
FUNCTION(HARDSWISH_BACKWARD) { return below(b, -3) ? 0 : at_most(3, b) ? a : a * (b / 3 + 0.5); }
FUNCTION(SIGMOID) { return sigmoid(a); }
FUNCTION(SIGMOID_BACKWARD) { return a * (1 - b) * b; }
FUNCTION(SILU) { return a * sigmoid(a); }
FUNCTION(SILU_BACKWARD) { return a * sigmoid(b) * (1 + b * (1 - sigmoid(b))); }
FUNCTION(TANH) { return is_number(a) ? signed_tanh(a) : a; }
FUNCTION(TANH_BACKWARD) { return a * (1 - b * b); }

static const float ROOT_HALF = 0.70710678, GELU_SLOPE = 1.59576912, GELU_CUBE = 0.044715;
FUNCTION(GELU) { return a / 2 * error_complement(-a * ROOT_HALF); }
FUNCTION(GELU_BACKWARD) { return a * (error_complement(-b * ROOT_HALF) / 2 + b * exp(-b * b / 2) * 0.39894228); }
FUNCTION(GELU_TANH) { return a * sigmoid(GELU_SLOPE * (a + GELU_CUBE * a * a * a)); }
FUNCTION(GELU_TANH_BACKWARD) {
  float gate = sigmoid(GELU_SLOPE * (b + GELU_CUBE * b * b * b));
  return a * (gate + b * gate * (1 - gate) * GELU_SLOPE * (1 + 3 * GELU_CUBE * b * b));
}

FUNCTION(DROPOUT) { return a * c * p; }

// The losses hold a against the target b.
FUNCTION(SMOOTH_L1) { return abs(a - b) < p ? (a - b) * (a - b) / 2 / p : abs(a - b) - p / 2; }
FUNCTION(SMOOTH_L1_BACKWARD) {  // c is the gradient, and q each element's share of it
  float direction = below(b, a) ? 1 : below(a, b) ? -1 : 0;
  return (p == 0 || at_most(p, abs(a - b)) ? direction : (a - b) / p) * q * c;
}
FUNCTION(LOGIT_LOSS) { return (1 - b) * a - ((c - 1) * b + 1) * (min(a, 0) - log_of_one_plus(exp(-abs(a)))); }

// c is a plane's mean, and the first of the four floats that norms.hlsl has left for it.
float of_plane(uint at) { return asfloat(third[at]); }
FUNCTION(STANDARDISE) { return (a - c) * of_plane(record + 1) + of_plane(record + 2); }
FUNCTION(STANDARDISE_BACKWARD) { return a * of_plane(record + 1) + of_plane(record + 2) + (b - c) * of_plane(record + 3); }

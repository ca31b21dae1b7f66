// A matmul's bias and activation, applied while its output is still in the cache.

// x times the normal distribution's share below it, from Abramowitz and Stegun's formula 7.1.26.
INLINE Floats gelu(Floats x) {
  const Floats t = 1.0f / (1.0f + (x < 0.0f ? -x : x) * (0.3275911f * 0.70710678f));
  Floats series = t * 1.061405429f - 1.453152027f;
  series = series * t + 1.421413741f;
  series = series * t - 0.284496736f;
  series = series * t + 0.254829592f;
  const Floats tail = 0.5f * t * series * exp_nonpositive(-0.5f * x * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

INLINE Floats gelu_tanh(Floats x) {
  const Floats twice = x * (1.5957691216f + 0.0713548163f * x * x);  // Of the tanh's argument.
  const Floats e = exp_nonpositive(x < 0.0f ? twice : -twice);
  return x * (x < 0.0f ? e : splat(1)) / (1.0f + e);
}

// For `rows` rows of one strip.
void activate(const MatmulArgs& args, int64_t strip, int64_t first_row, int64_t rows) {
  const float* bias = args.bias + strip * kStrip;
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    float* out = args.out + row * args.columns + strip * kStrip;
    UNROLL for (int i = 0; i < kStrip; i += kLanes) {
      const Floats x = load<Floats>(out + i) + load<Floats>(bias + i);
      store(out + i, args.activation == Activation::kGelu ? gelu(x) : gelu_tanh(x));
    }
  }
}

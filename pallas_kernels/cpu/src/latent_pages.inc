// Pages of latent attention, whose values are their keys' first features.

template <typename Head>
struct LatentHead : Head {
  using Left = typename Head::Left;
  using Right = typename Head::Right;

  void scale_weights(float*, int64_t, int64_t) const {}

  // The keys' panels run the other way, so they are transposed, a strip of features at a time.
  void add_values(const Left* weights, int64_t rows, int64_t start, int64_t stop,
                  float* sums) const {
    const int64_t dim = this->args.padded_value_dim();
    thread_local std::vector<char> memory;
    Right* strip = grow<Right>(memory, kStrip * kKvBlock);
    const Segment<Right> values{
        {strip, strip + kPanel * kKvBlock}, round_up(stop - start, 2), {strip, strip}};
    alignas(64) Right buffer[kStrip * kPanel];
    for (int64_t feature = 0; feature < dim; feature += kStrip) {
      for (int64_t first = start; first < stop; first += kPanel) {
        const Right* keys = this->key_features(first, feature, buffer);
        for (int panel = 0; panel < 2; ++panel) {
          transpose(keys + panel * kPanel * kPanel, stop - first,
                    strip + (panel * kKvBlock + first - start) * kPanel);
        }
      }
      multiply_strip<Right>({weights, kKvBlock, &values, 1, sums + feature, dim, true}, rows);
    }
  }

  // A square of 16 features and 16 tokens. Tokens past the first `used` may hold a stale NaN.
  static void transpose(const Right* __restrict keys, int64_t used, Right* __restrict values) {
    UNROLL for (int token = 0; token < kPanel; ++token) {
      UNROLL for (int d = 0; d < kPanel; ++d) {
        values[panel_offset<Right>(token, d)] = keys[panel_offset<Right>(d, token)];
      }
    }
    for (int64_t token = used; token < kPanel; ++token) {
      for (int d = 0; d < kPanel; ++d) values[panel_offset<Right>(token, d)] = 0;
    }
  }
};

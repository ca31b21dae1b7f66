// Pages of 8-bit keys and values, which are widened a strip at a time.

// The nearest E4M3 code, ties to even. What is too large saturates, and NaN stays NaN.
INLINE uint8_t fp8_code(float value) {
  if (value != value) return 0x7f;
  const float magnitude = std::min(std::fabs(value), 448.0f);
  const uint32_t bits = load<uint32_t>(&magnitude);
  const uint32_t code = magnitude < 0x1p-6f ? static_cast<uint32_t>(std::rint(magnitude * 512))
                                            : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return code | std::signbit(value) << 7;
}

// One KV head of one sequence. Each half of its page is a panel of codes as in AttentionArgs, with
// four steps of depth to a word, and then a float32 scale for each token.
template <typename Element>
struct CodedHead : SequenceHead {
  using Left = Operand<Element>;
  using Right = Left;

  uint32_t* half(int64_t position, int which) const {
    const int64_t index = page_index(position) * args.num_stored() + which;
    return static_cast<uint32_t*>(args.pages) + index * args.page_size * (args.padded_dim / 4 + 1);
  }
  uint32_t* scale(int64_t position, int which) const {
    return half(position, which) + args.page_size * args.padded_dim / 4 + position % args.page_size;
  }
  uint32_t* key_panel(int64_t position) const {
    return half(position, 0) + position % args.page_size / kPanel * kPanel * args.padded_dim / 4;
  }
  // 32 features of the keys of the 16 tokens from `position` on, widened into `buffer`.
  const Left* key_features(int64_t position, int64_t feature, Left* buffer) const {
    widen({args.codes}, key_panel(position) + feature / 4 * kPanel, scale(position, 0), kStrip / 4,
          buffer);
    return buffer;
  }
  uint32_t* value_panel(int64_t position, int64_t feature) const {
    const int64_t first_token = position % args.page_size / kPanel * kPanel;
    return half(position, 1) + (feature / kPanel * args.page_size + first_token) * kPanel / 4;
  }

  // Writes a head's scale, and calls put(feature, code) for each of its padded features.
  template <typename Put>
  void encode(const float* features, uint32_t* scale_word, const Put& put) const {
    const bool is_fp8 = args.codes == Codes::kFp8;
    float top = 0, check = 0;
    for (int64_t d = 0; d < args.head_dim; ++d) {
      top = std::max(top, std::fabs(features[d]));
      check += features[d] - features[d];  // NaN, unless every feature is finite.
    }
    const float scale = is_fp8 || top == 0 ? 1 : top / 127, stored = scale + check;
    *scale_word = load<uint32_t>(&stored);
    for (int64_t d = 0; d < args.padded_dim; ++d) {
      const float value = d < args.head_dim && check == 0 ? features[d] / scale : 0;
      put(d, is_fp8 ? fp8_code(value) : std::clamp(std::rint(value), -127.0f, 127.0f) + 128);
    }
  }

  void store_token(int64_t position, const float* keys, const float* values) const {
    const int64_t slot = position % kPanel;
    uint8_t* key_codes = reinterpret_cast<uint8_t*>(key_panel(position));
    encode(keys, scale(position, 0),
           [&](int64_t d, uint8_t code) { key_codes[panel_offset<uint8_t>(d, slot)] = code; });
    if (args.is_latent) return;
    uint32_t* value_words = value_panel(position, 0) + slot / 4 * kPanel;
    encode(values, scale(position, 1), [&](int64_t d, uint32_t code) {
      uint32_t& word = value_words[d / kPanel * kPanel * args.page_size / 4 + d % kPanel];
      // Values are multiplied a word at a time, and its later bytes may hold a stale NaN.
      word = (slot % 4 ? word : 0) | code << slot % 4 * 8;
    });
  }

  // scores[rows][kKvBlock] = queries times the keys at [start, stop).
  void score_keys(const Left* queries, int64_t rows, int64_t start, int64_t stop,
                  float* scores) const {
    const int64_t dim = args.padded_dim;
    thread_local std::vector<char> memory;
    Left* wide = grow<Left>(memory, kStrip * dim);
    const Segment<Left> keys{{wide, wide + kPanel * dim}, dim, {wide, wide}};
    for (int64_t position = start; position < stop; position += kStrip) {
      for (int panel = 0; panel < 2; ++panel) {
        // Past the end there may be no page; any panel will do for scores that are masked.
        const int64_t first = std::min(position + panel * kPanel, stop - 1) / kPanel * kPanel;
        widen({args.codes}, key_panel(first), scale(first, 0), dim / 4, wide + panel * kPanel * dim);
      }
      multiply_strip<Left>({queries, dim, &keys, 1, scores + position - start, kKvBlock, false},
                           rows);
    }
  }

  // The values' scales run along the depth of their product, so they go into the weights.
  void scale_weights(float* weights, int64_t start, int64_t stop) const {
    for (int64_t first = start; first < stop; first += kPanel) {
      const uint32_t* scales = scale(first, 1);
      for (int64_t i = 0; i < std::min<int64_t>(kPanel, stop - first); ++i) {
        weights[first - start + i] *= load<float>(scales + i);
      }
    }
  }

  // sums[rows][padded_dim] += weights[rows][kKvBlock] times the values at [start, stop).
  void add_values(const Left* weights, int64_t rows, int64_t start, int64_t stop,
                  float* sums) const {
    thread_local std::vector<char> memory;
    Left* wide = grow<Left>(memory, kStrip * kKvBlock);
    const Segment<Left> values{
        {wide, wide + kPanel * kKvBlock}, round_up(stop - start, 4), {wide, wide}};
    uint32_t ones[kPanel];
    std::fill_n(ones, kPanel, 0x3f800000u);
    for (int64_t feature = 0; feature < args.padded_dim; feature += kStrip) {
      for (int64_t first = start; first < stop; first += kPanel) {
        const int64_t lines = ceil_div(std::min<int64_t>(kPanel, stop - first), 4);
        for (int panel = 0; panel < 2; ++panel) {
          widen({args.codes}, value_panel(first, feature + panel * kPanel), ones, lines,
                wide + (panel * kKvBlock + first - start) * kPanel);
        }
      }
      multiply_strip<Left>({weights, kKvBlock, &values, 1, sums + feature, args.padded_dim, true},
                           rows);
    }
  }
};

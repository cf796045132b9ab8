#include "device/emulator/host_attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "device/half.h"
#include "meshfuse/interrupt.h"

namespace meshfuse::emulator {
namespace {

template <typename Element>
Element* row_of(const HeadsView& view, std::int64_t batch, std::int64_t head, std::int64_t row) {
  return static_cast<Element*>(view.data) + batch * view.batch_stride + head * view.head_stride +
         row * view.row_stride;
}

/// One head's rows, widened.
class HeadMatrix {
 public:
  HeadMatrix(std::int64_t rows, std::int64_t width) : rows_(rows), width_(width), values_(rows * width) {}

  std::span<double> operator[](std::int64_t row) { return std::span(values_).subspan(row * width_, width_); }

  template <typename Element>
  HeadMatrix load(const HeadsView& view, std::int64_t batch, std::int64_t head) && {
    for (std::int64_t row = 0; row < rows_; ++row) {
      std::ranges::transform(std::span(row_of<Element>(view, batch, head, row), width_), (*this)[row].begin(),
                             [](Element element) { return static_cast<float>(element); });
    }
    return std::move(*this);
  }

  template <typename Element>
  void store(const HeadsView& view, std::int64_t batch, std::int64_t head) {
    for (std::int64_t row = 0; row < rows_; ++row) {
      std::ranges::transform((*this)[row], row_of<Element>(view, batch, head, row),
                             [](double value) { return Element(static_cast<float>(value)); });
    }
  }

 private:
  std::int64_t rows_, width_;
  std::vector<double> values_;
};

double dot_product(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void add_multiple(double factor, std::span<const double> row, std::span<double> total) {
  for (size_t i = 0; i < row.size(); ++i) total[i] += factor * row[i];
}

/// One key head of one batch, with the heads that it serves.
template <typename Element>
class KeyHead {
 public:
  KeyHead(const FusedAttention& attention, std::int64_t batch, std::int64_t key_head)
      : a_(attention),
        batch_(batch),
        key_head_(key_head),
        k_(load(a_.k, key_head, a_.keys, a_.width)),
        v_(load(a_.v, key_head, a_.keys, a_.value_width)),
        k_gradient_(a_.is_backward ? a_.keys : 0, a_.width),
        v_gradient_(a_.is_backward ? a_.keys : 0, a_.value_width) {}

  void run() {
    const std::int64_t group = a_.heads / a_.key_heads;
    for (std::int64_t head = key_head_ * group; head < (key_head_ + 1) * group; ++head)
      a_.is_backward ? backward(head) : forward(head);
    k_gradient_.store<Element>(a_.k_gradient, batch_, key_head_);
    v_gradient_.store<Element>(a_.v_gradient, batch_, key_head_);
  }

 private:
  HeadMatrix load(const HeadsView& view, std::int64_t head, std::int64_t rows, std::int64_t width) const {
    return HeadMatrix(rows, width).load<Element>(view, batch_, head);
  }

  /// Scaled, and of the keys that the query sees.
  std::vector<double> scores_of(std::span<const double> query, std::int64_t row) {
    check_interrupt();
    std::vector<double> scores(a_.causal_offset ? std::min(a_.keys, row + *a_.causal_offset + 1) : a_.keys);
    for (std::int64_t key = 0; key < std::ssize(scores); ++key)
      scores[key] = a_.scale * dot_product(query, k_[key]);
    return scores;
  }

  void forward(std::int64_t head) {
    HeadMatrix q = load(a_.q, head, a_.queries, a_.width), output(a_.queries, a_.value_width);
    for (std::int64_t row = 0; row < a_.queries; ++row) {
      const std::vector<double> scores = scores_of(q[row], row);
      const double largest = std::ranges::max(scores);
      double total = 0;
      for (const double score : scores) total += std::exp(score - largest);
      for (std::int64_t key = 0; key < std::ssize(scores); ++key)
        add_multiple(std::exp(scores[key] - largest) / total, v_[key], output[row]);
      *row_of<float>(a_.statistics_view(), batch_, head, row) = static_cast<float>(largest + std::log(total));
    }
    output.store<Element>(a_.output, batch_, head);
  }

  void backward(std::int64_t head) {
    HeadMatrix q = load(a_.q, head, a_.queries, a_.width), q_gradient(a_.queries, a_.width);
    HeadMatrix output = load(a_.output, head, a_.queries, a_.value_width);
    HeadMatrix output_gradient = load(a_.output_gradient, head, a_.queries, a_.value_width);
    for (std::int64_t row = 0; row < a_.queries; ++row) {
      const std::vector<double> scores = scores_of(q[row], row);
      const double logsumexp = *row_of<float>(a_.statistics_view(), batch_, head, row);
      const double mean_gradient = dot_product(output_gradient[row], output[row]);
      for (std::int64_t key = 0; key < std::ssize(scores); ++key) {
        const double weight = std::exp(scores[key] - logsumexp);
        const double score_gradient =
            a_.scale * weight * (dot_product(output_gradient[row], v_[key]) - mean_gradient);
        add_multiple(weight, output_gradient[row], v_gradient_[key]);
        add_multiple(score_gradient, k_[key], q_gradient[row]);
        add_multiple(score_gradient, q[row], k_gradient_[key]);
      }
    }
    q_gradient.store<Element>(a_.q_gradient, batch_, head);
  }

  const FusedAttention& a_;
  std::int64_t batch_, key_head_;
  HeadMatrix k_, v_, k_gradient_, v_gradient_;
};

ByteSet bytes_of_heads(const HeadsView& view, std::int64_t batches, std::int64_t heads, std::int64_t rows,
                       std::int64_t width, int element_bytes) {
  const std::array<ByteSet::Axis, 3> axes{
      {{batches, view.batch_stride}, {heads, view.head_stride}, {rows, view.row_stride}}};
  return ByteSet::of_strided(view.data, element_bytes, axes, width);
}

}  // namespace

void host_attention(const FusedAttention& attention) {
  for (std::int64_t batch = 0; batch < attention.batches; ++batch) {
    for (std::int64_t key_head = 0; key_head < attention.key_heads; ++key_head) {
      if (attention.dtype == DType::F16) {
        KeyHead<Half>(attention, batch, key_head).run();
      } else {
        KeyHead<BFloat16>(attention, batch, key_head).run();
      }
    }
  }
}

void add_to_footprint(const FusedAttention& attention, Footprint& footprint) {
  const FusedAttention& a = attention;
  const auto by_query = [&](const HeadsView& view, std::int64_t width) {
    return bytes_of_heads(view, a.batches, a.heads, a.queries, width, size_of(a.dtype));
  };
  const auto by_key = [&](const HeadsView& view, std::int64_t width) {
    return bytes_of_heads(view, a.batches, a.key_heads, a.keys, width, size_of(a.dtype));
  };
  footprint.reads.push_back(by_query(a.q, a.width));
  footprint.reads.push_back(by_key(a.k, a.width));
  footprint.reads.push_back(by_key(a.v, a.value_width));
  std::vector<ByteSet>& of_forward_results = a.is_backward ? footprint.reads : footprint.writes;
  of_forward_results.push_back(by_query(a.output, a.value_width));
  of_forward_results.push_back(
      bytes_of_heads(a.statistics_view(), a.batches, a.heads, a.queries, 1, sizeof(float)));
  if (!a.is_backward) return;
  footprint.reads.push_back(by_query(a.output_gradient, a.value_width));
  footprint.writes.push_back(by_query(a.q_gradient, a.width));
  footprint.writes.push_back(by_key(a.k_gradient, a.width));
  footprint.writes.push_back(by_key(a.v_gradient, a.value_width));
}

}  // namespace meshfuse::emulator

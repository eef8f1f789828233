// The layers that hls4ml lacks, for io_stream: each item of a stream is one pixel.
#ifndef NEARFAB_LAYERS_H_
#define NEARFAB_LAYERS_H_

#include "hls_stream.h"
#include "nnet_common.h"

namespace nnet {

// starts[channel] is the entry of that channel's table for an input of zero.
template <class data_T, class res_T, typename CONFIG_T, class table_T, class starts_T>
void table_lookup(hls::stream<data_T> &data, hls::stream<res_T> &res, table_T table[],
                  starts_T starts[]) {
    typedef typename CONFIG_T::grid_t grid_t;
LookupPixels:
    for (int pixel = 0; pixel < CONFIG_T::n_pixels; pixel++) {
        data_T in = data.read();
        res_T out;
        PRAGMA_DATA_PACK(out)
    LookupChannels:
        for (int channel = 0; channel < data_T::size; channel++) {
            #pragma HLS PIPELINE II=1
            grid_t value = in[channel];
            ap_int<grid_t::width> steps = value.range(grid_t::width - 1, 0);
            out[channel] = table[starts[channel].to_int() + steps.to_int()];
        }
        res.write(out);
    }
}

// The second stream has a pixel for each of the first's, or one for them all.
template <class data_T, class factor_T, class res_T, typename CONFIG_T>
void map_product(hls::stream<data_T> &data, hls::stream<factor_T> &factors,
                 hls::stream<res_T> &res) {
    factor_T factor;
ProductPixels:
    for (int pixel = 0; pixel < CONFIG_T::n_pixels; pixel++) {
        if (pixel < CONFIG_T::n_factors)
            factor = factors.read();
        data_T in = data.read();
        res_T out;
        PRAGMA_DATA_PACK(out)
    ProductChannels:
        for (int channel = 0; channel < data_T::size; channel++) {
            #pragma HLS PIPELINE II=1
            out[channel] = in[channel] * factor[channel];
        }
        res.write(out);
    }
}

// The mean of the window whose first pixel is at (top, left), over the pixels inside the map.
template <class data_T, class res_T, typename CONFIG_T>
res_T window_mean(data_T lines[CONFIG_T::pool_height][CONFIG_T::in_width], int top, int left) {
    res_T out;
    PRAGMA_DATA_PACK(out)
MeanChannels:
    for (int channel = 0; channel < data_T::size; channel++) {
        #pragma HLS PIPELINE
        typename CONFIG_T::accum_t sum = 0;
        int area = 0;
        for (int down = 0; down < CONFIG_T::pool_height; down++) {
            for (int across = 0; across < CONFIG_T::pool_width; across++) {
                int row = top + down, column = left + across;
                if (row >= 0 && row < CONFIG_T::in_height && column >= 0 &&
                    column < CONFIG_T::in_width) {
                    sum += lines[row % CONFIG_T::pool_height][column][channel];
                    area++;
                }
            }
        }
        sum /= area;
        out[channel] = sum;
    }
    return out;
}

// An average pool that leaves its padding out. Each window is done when its last pixel arrives.
template <class data_T, class res_T, typename CONFIG_T>
void border_average(hls::stream<data_T> &data, hls::stream<res_T> &res) {
    static data_T lines[CONFIG_T::pool_height][CONFIG_T::in_width];
AverageRows:
    for (int row = 0; row < CONFIG_T::in_height + CONFIG_T::pad_bottom; row++) {
    AverageColumns:
        for (int column = 0; column < CONFIG_T::in_width + CONFIG_T::pad_right; column++) {
            if (row < CONFIG_T::in_height && column < CONFIG_T::in_width)
                lines[row % CONFIG_T::pool_height][column] = data.read();
            int top = row + 1 - CONFIG_T::pool_height, left = column + 1 - CONFIG_T::pool_width;
            int down = top + CONFIG_T::pad_top, across = left + CONFIG_T::pad_left;
            if (down >= 0 && down % CONFIG_T::stride_height == 0 && across >= 0 &&
                across % CONFIG_T::stride_width == 0)
                res.write(window_mean<data_T, res_T, CONFIG_T>(lines, top, left));
        }
    }
}

} // namespace nnet

#endif

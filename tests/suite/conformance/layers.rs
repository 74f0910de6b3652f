use burn::{
    prelude::*,
    tensor::{activation::log_softmax, module::*, ops::*},
};

use super::harness::cases;

cases! {
    gradients "embedding" => |t| {
        let (table, ids) = (t.float([7, 4]), t.int([3, 5], 7));
        t.check(embedding(table, ids));
    };
    gradients "embedding of fewer tokens than rows" => |t| {
        let (table, ids) = (t.float([11, 3]), t.int([2, 4], 11));
        t.check(embedding(table, ids));
    };
    gradients "linear" => |t| {
        let (x, weight, bias) = (t.float([3, 2, 5]), t.float([5, 4]), t.float([4]));
        t.check(linear(x.clone().slice(0..1), weight.clone(), None));
        t.check(linear(x, weight, Some(bias)));
    };
    gradients "conv1d" => |t| {
        let (x, weight, bias) = (t.float([3, 2, 7]), t.float([5, 2, 3]), t.float([5]));
        t.check(conv1d(x, weight, Some(bias), ConvOptions::new([2], [1], [1], 1)));
    };
    gradients "conv2d" => |t| {
        let (x, weight, bias) = (t.float([2, 3, 5, 4]), t.float([4, 3, 2, 3]), t.float([4]));
        t.check(conv2d(x, weight, Some(bias), ConvOptions::new([1, 2], [1, 1], [2, 1], 1)));
    };
    gradients "conv2d in groups" => |t| {
        let (x, weight, bias) = (t.float([3, 4, 3, 3]), t.float([6, 2, 2, 2]), t.float([6]));
        t.check(conv2d(x, weight, Some(bias), ConvOptions::new([1, 1], [0, 1], [1, 1], 2)));
    };
    gradients "conv3d of one row" => |t| {
        let (x, weight, bias) = (t.float([1, 2, 3, 2, 3]), t.float([3, 2, 2, 1, 2]), t.float([3]));
        t.check(conv3d(x, weight, Some(bias), ConvOptions::new([1; 3], [0; 3], [1; 3], 1)));
    };
    gradients "conv_transpose1d in groups" => |t| {
        let (x, weight, bias) = (t.float([3, 4, 5]), t.float([4, 3, 2]), t.float([6]));
        let options = ConvTransposeOptions::new([2], [1], [1], [1], 2);
        t.check(conv_transpose1d(x, weight, Some(bias), options));
    };
    gradients "conv_transpose2d" => |t| {
        let (x, weight, bias) = (t.float([2, 3, 3, 2]), t.float([3, 4, 2, 2]), t.float([4]));
        let options = ConvTransposeOptions::new([2, 1], [0; 2], [0; 2], [1; 2], 1);
        t.check(conv_transpose2d(x, weight, Some(bias), options));
    };
    gradients "conv_transpose3d" => |t| {
        let (x, weight, bias) = (t.float([2, 2, 2, 1, 2]), t.float([2, 3, 1, 2, 2]), t.float([3]));
        let options = ConvTransposeOptions::new([1; 3], [0; 3], [0; 3], [1; 3], 1);
        t.check(conv_transpose3d(x, weight, Some(bias), options));
    };
    gradients "deform_conv2d" => |t| {
        let (x, offset, weight) = (t.float([2, 2, 3, 3]), t.float([2, 8, 2, 2]), t.float([3, 2, 2, 2]));
        let options = DeformConvOptions::new([1; 2], [0; 2], [1; 2], 1, 1);
        t.check(deform_conv2d(x, offset, weight, None, None, options));
    };
    gradients "pooling in 1-D" => |t| {
        let x = t.float([3, 2, 7]);
        t.check(avg_pool1d(x.clone(), AvgPoolOptions::new([3]).with_padding([1])));
        t.check(adaptive_avg_pool1d(x.clone(), 3));
        t.check(max_pool1d(x.clone(), MaxPoolOptions::new([2])));
        let (values, indices) = max_pool1d_with_indices(x, MaxPoolOptions::new([3]).with_stride([2]));
        t.check(values);
        t.check(indices);
    };
    gradients "pooling in 2-D" => |t| {
        let x = t.float([2, 3, 5, 4]);
        t.check(avg_pool2d(x.clone(), AvgPoolOptions::new([2, 3]).with_stride([1, 1])));
        t.check(adaptive_avg_pool2d(x.clone(), [2, 3]));
        t.check(max_pool2d(x.clone(), MaxPoolOptions::new([2, 2])));
        let (values, indices) = max_pool2d_with_indices(x, MaxPoolOptions::new([3, 2]));
        t.check(values);
        t.check(indices);
    };
    gradients "pooling in 3-D" => |t| {
        let x = t.float([2, 3, 3, 2, 4]);
        t.check(adaptive_avg_pool3d(x, [2, 1, 3]));
    };
    gradients "interpolate and unfold4d" => |t| {
        let x = t.float([3, 2, 3, 4]);
        let options = InterpolateOptions::new(InterpolateMode::Nearest).with_output_size([5, 3]);
        t.check(interpolate(x.clone(), options));
        t.check(unfold4d(x, [2, 2], UnfoldOptions::new([1; 2], [0; 2], [1; 2])));
    };
    values "sampling" => |t| {
        let (x, grid) = (t.float([3, 2, 4, 4]), t.float([3, 2, 3, 2]));
        let options = InterpolateOptions::new(InterpolateMode::Bilinear).with_output_size([3, 7]);
        t.check(interpolate(x.clone(), options));
        t.check(x.grid_sample_2d(grid, GridSampleOptions::default()));
    };
    gradients "layer_norm" => |t| {
        let (x, gamma, beta) = (t.float([3, 2, 5]), t.float([5]), t.float([5]));
        t.check(layer_norm(x, gamma, Some(beta), 1e-5));
    };
    gradients "batch_norm" => |t| {
        let (x, gamma, beta) = (t.float([5, 3, 2]), t.float([3]), t.float([3]));
        let (mean, variance) = (t.float([3]), t.positive([3]));
        t.check(batch_norm(x.clone(), gamma.clone(), beta.clone(), mean, variance, 1e-5));
        let trained = batch_norm_train(x, gamma, beta, 1e-5);
        t.check(trained.output);
        t.check(trained.mean.detach());
        t.check(trained.variance.detach());
    };
    gradients "attention" => |t| {
        let (q, k, v) = (t.float([2, 3, 4, 2]), t.float([2, 3, 4, 2]), t.float([2, 3, 4, 2]));
        let bias = t.float([2, 3, 4, 4]);
        let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
        t.check(attention(q.clone(), k.clone(), v.clone(), None, None, causal));
        let mask = Tensor::<2, Bool>::tril_mask([4, 4], 1, &t.device).expand([2, 3, 4, 4]);
        t.check(attention(q, k, v, Some(mask), Some(bias), Default::default()));
    };
    gradients "ctc_loss" => |t| {
        let (logits, targets) = (t.float([4, 3, 3]), t.int([3, 2], 2) + 1);
        let lengths = |values| Tensor::<1, Int>::from_ints(values, &t.device);
        let (inputs, outputs) = (lengths([4, 3, 4]), lengths([2, 1, 2]));
        t.check(ctc_loss(log_softmax(logits, 2), targets, inputs, outputs, 0));
    };
}

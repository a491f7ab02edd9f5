"""Which way a metric is better, where only its name can say."""

import pytest

import weightsvc
from weightsvc._registry.best import _checked_mode

# The web page's tests hold the page to the same table.
MODES = {
    "min": "loss val_loss loss/val val_loss_epoch iou_loss logloss mean_absolute_error val_mae "
    "word_error_rate val/rmse binary_crossentropy valLoss loss_box val/loss/dataloader_idx_0 losses/total "
    "loss_mask_iou dice_loss scale_loss val_mse_depth negative_log_likelihood_loss error_top5",
    "max": "acc val_accuracy eval/accuracy acc@5 acc1 val_acc_top5 auc_1 roc_auc_score precision_at_recall "
    "mean_io_u mIoU f1_score eval_f1_macro r2_score dice_score val_io_u val_io_u_1 accuracy_cats "
    "val_f1score bleu_score rougeL_score mAP_score metrics/precision(B) top1acc auc_pr valacc",
    None: "fid_score score brier_score anomaly_score previous grad_accum loss_scale accuracy_drop entropy "
    "neg_mean_squared_error one_minus_iou 1-acc error_reduction acc_std loss_weight loss_f1 "
    "fpr_at_95_recall fpr@95recall grad_acc_steps dice inaccuracy lossless_share",
}


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_name_that_settles_the_mode(mode):
    assert [name for name in MODES[mode].split() if _checked_mode(None, name) != mode] == []


def test_any_other_name_needs_a_mode():
    for name in MODES[None].split():
        with pytest.raises(weightsvc.FormatError, match="Pass mode='min' or mode='max'"):
            _checked_mode(None, name)
        assert _checked_mode("min", name) == "min"

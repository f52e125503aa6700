"""DSC-VGG16: the tumour proportion score of a PD-L1 IHC slide, from two patch classifiers."""

"""SS-OPDet: semi-supervised open-set detection of dead pines."""

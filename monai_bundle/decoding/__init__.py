"""The image decoder that the daemon, the review site and training share.

`files.decode_file` decodes an image file. `dicom.get_encoded_frame` and `frames.decode_frame` decode a DICOM frame.
"""

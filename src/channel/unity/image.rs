//! Compressed observations: one PNG file or several back to back, as floats from 0 to 1.

use std::io::Cursor;

use png::{Decoder, DecodingError, Transformations};

use crate::sys::allocate;
use crate::{Kind, Result, bail};

const SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";

/// Where the channels are in an observation's shape.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    #[default]
    ChannelsFirst,
    ChannelsLast,
}

impl Layout {
    /// Unity's package put the channels first from its version 3. Nothing on the wire says so.
    pub fn of_package(major: Option<u32>) -> Self {
        if major.is_some_and(|major| major < 3) { Self::ChannelsLast } else { Self::ChannelsFirst }
    }

    /// The layout under which `shape` has this height and width; `self` if both would do.
    fn fit(self, shape: [usize; 3], size: [usize; 2]) -> Result<Self> {
        match (shape[1..] == size, shape[..2] == size) {
            (true, true) => Ok(self),
            (true, false) => Ok(Self::ChannelsFirst),
            (false, true) => Ok(Self::ChannelsLast),
            _ => bail!(
                Protocol,
                "a PNG of {} x {} pixels does not fit the shape {shape:?}",
                size[0],
                size[1]
            ),
        }
    }
}

/// Takes the first file off `files`, by walking its chunks.
fn split_file<'a>(files: &mut &'a [u8]) -> Result<&'a [u8]> {
    let cut_short = || Kind::Protocol.error("the compressed data is not a whole PNG");
    let mut end = files.starts_with(SIGNATURE).then_some(SIGNATURE.len()).ok_or_else(cut_short)?;
    loop {
        let header = files.get(end..).and_then(<[u8]>::first_chunk::<8>).ok_or_else(cut_short)?;
        end += 12 + u32::from_be_bytes([header[0], header[1], header[2], header[3]]) as usize;
        if header.ends_with(b"IEND") {
            return files.split_off(..end).ok_or_else(cut_short);
        }
    }
}

/// Fills `values`, which is zeroed and has as many items as `shape` describes, in that shape.
///
/// `mapping` gives each decoded channel's place, or -1 to drop it; channels that share a place are
/// averaged. With no mapping, the first channels are kept, or one file is averaged into grey.
pub fn decode(
    mut files: &[u8],
    shape: &[usize],
    mapping: &[i32],
    mut layout: Layout,
    values: &mut [f32],
) -> Result<()> {
    let Some(shape) = <[usize; 3]>::try_from(shape).ok().filter(|_| !values.is_empty()) else {
        bail!(Protocol, "a PNG cannot have the shape {shape:?}");
    };
    let corrupt = |cause: DecodingError| Kind::Protocol.error(format!("a PNG is corrupt: {cause}"));
    let (mut samples, mut shares, mut decoded) = (Vec::new(), Vec::<u32>::new(), 0);
    let mut first_size = None;
    while first_size.is_none() || files.starts_with(SIGNATURE) {
        let mut decoder = Decoder::new(Cursor::new(split_file(&mut files)?));
        decoder.set_transformations(Transformations::normalize_to_color8());
        let mut reader = decoder.read_info().map_err(corrupt)?;
        let size = [reader.info().height as usize, reader.info().width as usize];
        let is_first = first_size.is_none();
        if *first_size.get_or_insert(size) != size {
            bail!(Protocol, "the PNGs of one observation differ in size");
        }
        // Before any allocation, so that a file's own claims cannot make us use more memory.
        layout = layout.fit(shape, size)?;
        let (pixels, depth) = (size[0] * size[1], reader.output_color_type().0.samples());
        let channels = values.len() / pixels;
        shares.resize(channels, 0);
        allocate::check_room(pixels * depth)?;
        samples.resize(pixels * depth, 0);
        reader.next_frame(&mut samples).map_err(corrupt)?;
        for source in 0..depth {
            let target = match mapping {
                [] if channels == 1 => is_first.then_some(0),
                [] => Some(decoded + source).filter(|target| *target < channels),
                _ => mapping.get(decoded + source).and_then(|target| usize::try_from(*target).ok()),
            };
            let Some(target) = target else { continue };
            let Some(share) = shares.get_mut(target) else {
                bail!(Protocol, "the channel mapping names channel {target} of {channels}");
            };
            *share += 1;
            let plane = samples.chunks_exact(depth).map(|pixel| f32::from(pixel[source]) / 255.0);
            for_plane(values, layout, target, channels, plane, |value, sample| *value += sample);
        }
        decoded += depth;
    }
    if !mapping.is_empty() && mapping.len() != decoded {
        bail!(
            Protocol,
            "the PNGs have {decoded} channels, but their mapping has {}",
            mapping.len()
        );
    }
    for (target, share) in shares.iter().enumerate() {
        match share {
            0 => bail!(Protocol, "the PNGs give nothing for channel {target} of {}", shares.len()),
            1 => {}
            _ => {
                let divisor = std::iter::repeat(*share as f32);
                for_plane(values, layout, target, shares.len(), divisor, |value, by| *value /= by);
            }
        }
    }
    Ok(())
}

/// Applies `operands` to the values of one channel, pixel by pixel.
#[inline]
fn for_plane(
    values: &mut [f32],
    layout: Layout,
    channel: usize,
    channels: usize,
    operands: impl Iterator<Item = f32>,
    apply: impl Fn(&mut f32, f32),
) {
    let pixels = values.len() / channels;
    match layout {
        Layout::ChannelsFirst => {
            let plane = values[channel * pixels..][..pixels].iter_mut();
            plane.zip(operands).for_each(|(value, operand)| apply(value, operand));
        }
        Layout::ChannelsLast => {
            let plane = values.chunks_exact_mut(channels).map(|pixel| &mut pixel[channel]);
            plane.zip(operands).for_each(|(value, operand)| apply(value, operand));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Layout::{ChannelsFirst, ChannelsLast};
    use super::*;

    /// One row of RGB pixels.
    fn png(samples: &[u8]) -> Vec<u8> {
        let mut file = Vec::new();
        let mut encoder = png::Encoder::new(&mut file, samples.len() as u32 / 3, 1);
        encoder.set_color(png::ColorType::Rgb);
        encoder.write_header().unwrap().write_image_data(samples).unwrap();
        file
    }

    fn decoded(
        files: &[u8],
        shape: [usize; 3],
        mapping: &[i32],
        layout: Layout,
    ) -> Result<Vec<u8>> {
        let mut values = vec![0.0; shape.iter().product()];
        decode(files, &shape, mapping, layout, &mut values)?;
        Ok(values.iter().map(|value| (value * 255.0).round() as u8).collect())
    }

    #[test]
    fn the_shape_decides_the_layout_where_it_can() {
        let file = png(&[1, 2, 3, 4, 5, 6]);
        assert_eq!(decoded(&file, [3, 1, 2], &[], ChannelsLast).unwrap(), [1, 4, 2, 5, 3, 6]);
        assert_eq!(decoded(&file, [1, 2, 3], &[], ChannelsFirst).unwrap(), [1, 2, 3, 4, 5, 6]);
        assert_eq!(decoded(&file, [1, 1, 2], &[], ChannelsFirst).unwrap(), [2, 5]);
        assert_eq!(ChannelsLast.fit([3, 3, 3], [3, 3]), Ok(ChannelsLast));
    }

    #[test]
    fn several_files_are_joined_and_mapped() {
        let files = [png(&[1, 2, 3, 4, 5, 6]), png(&[7, 8, 9, 10, 11, 12])].concat();
        let decoded = |shape, mapping| decoded(&files, shape, mapping, ChannelsFirst).unwrap();
        assert_eq!(decoded([4, 1, 2], &[]), [1, 4, 2, 5, 3, 6, 7, 10]);
        assert_eq!(decoded([2, 1, 2], &[1, 1, 1, -1, 0, -1]), [8, 11, 2, 5]);
        assert_eq!(decoded([1, 2, 2], &[1, 1, 1, -1, 0, -1]), [8, 2, 11, 5]);
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        let file = png(&[1, 2, 3, 4, 5, 6]);
        for (shape, mapping, why) in [
            ([3, 2, 2], &[][..], "does not fit"),
            ([4, 1, 2], &[], "nothing for channel 3"),
            ([2, 1, 2], &[0, 1], "mapping has 2"),
            ([2, 1, 2], &[0, 1, 2], "names channel 2"),
            ([0, 1, 2], &[0, 0, 0], "cannot have the shape"),
        ] {
            let error = decoded(&file, shape, mapping, ChannelsFirst).unwrap_err();
            assert!(error.message.contains(why), "{error}");
        }
        for len in 0..file.len() {
            assert!(decoded(&file[..len], [3, 1, 2], &[], ChannelsFirst).is_err());
        }
    }
}
